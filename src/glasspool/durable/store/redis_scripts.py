"""Each step of the Redis store as one Lua script. `redis_layout` has the keys and the helpers."""

from glasspool.durable.store.redis_layout import owners_script, script

#: the limit or -1, then (task, key, rank, delay, notes) and the payload of each -> how many fit
PUSH = script(r"""
local fit, limit = (#ARGV - FIRST) / 2, tonumber(ARGV[FIRST])
if limit >= 0 then
  local counts = call('HGETALL', prefix .. 'counts')
  for i = 1, #counts, 2 do
    if counts[i]:find('^ready:') or counts[i]:find('^scheduled:') then
      limit = limit - counts[i + 1]
    end
  end
  fit = math.min(fit, limit)
end
if fit <= 0 then return 0 end

local last, bodies = reserve_ids(fit), {}  -- A full Redis refuses this first write.
register()
for i = 1, fit do
  local id = id_of(last + i)
  local task, key, rank, delay, notes =
    ARGV[FIRST + 2 * i - 1]:match('^(.-)\255(.-)\255(.-)\255(.-)\255(.*)')
  append(bodies, id, ARGV[FIRST + 2 * i])
  place(id, task, key, rank, tonumber(delay), notes)
end
in_slices('HSET', payloads, bodies)
flush()
return fit
""")

#: the declared tasks as JSON
JOIN = owners_script("""
renew()
call('HSET', prefix .. 'owner:' .. me, 'tasks', ARGV[FIRST])
""")

#: max_bytes, the wants as JSON -> rows
TAKE = owners_script(r"""
local budget, wants, rows, taken = tonumber(ARGV[FIRST]), cjson.decode(ARGV[FIRST + 1]), {}, {}

local function promote(task)
  local scheduled = prefix .. 'scheduled:' .. task
  local due = call('ZRANGEBYSCORE', scheduled, '-inf', time, 'LIMIT', 0, 2000)
  if #due == 0 then return end
  for _, id in ipairs(due) do
    local _, key, rank = about(id)
    if key then enqueue(id, task, key, rank) end
  end
  call('ZREMRANGEBYRANK', scheduled, 0, #due - 1)
  count('scheduled', task, -#due)
end

local function take_from(task, key, most, worst_rank)
  local line, gone, before = line_of(task, key), 0, #rows
  for _, id in ipairs(call('ZRANGEBYSCORE', line, '-inf', worst_rank, 'LIMIT', 0, most)) do
    local row, size = row_of(id)
    gone = gone + 1
    if row then
      rows[#rows + 1], budget = row, budget - size
      append(taken, id, task)
      if budget <= 0 then break end
    end
  end
  if gone > 0 then call('ZREMRANGEBYRANK', line, 0, gone - 1) end
  count('ready', task, -gone)
  count('taken', task, #rows - before)
  return gone
end

-- A line with no room leaves `heads` until the end, so it is passed over only once.
local function serve(want)
  local heads, full, left = prefix .. 'heads:' .. want.task, {}, want.limit
  while left > 0 and (budget > 0 or #rows == 0) do
    local head = call('ZPOPMIN', heads)[1]
    if not head then break end
    local key = head:sub(17)
    local room = want.rooms[key] or want.per_key
    if room > 0 then
      local _, next_rank = head_of(heads)
      local gone = take_from(want.task, key, math.min(room, left), next_rank or '+inf')
      room, left = room - gone, left - gone
      want.rooms[key] = room
    end
    if room > 0 then list_line(want.task, key) else full[#full + 1] = key end
  end
  for _, key in ipairs(full) do list_line(want.task, key) end
end

renew()
for _, want in ipairs(wants) do promote(want.task) end
flush()
for _, want in ipairs(wants) do
  local head, rank = head_of(prefix .. 'heads:' .. want.task)
  want.head, want.rank = head or '', tonumber(rank) or math.huge
end
table.sort(wants, function(a, b)
  return a.rank < b.rank or (a.rank == b.rank and a.head < b.head)
end)
for _, want in ipairs(wants) do serve(want) end
in_slices('HSET', mine, taken)
flush()
return table.concat(rows, '\254')
""")

#: the ids that are done, joined by spaces, then the changes as JSON
SETTLE = owners_script("""
local done = {}
for id in ARGV[FIRST]:gmatch('%d+') do
  local task = call('HGET', mine, id)
  if task and call('HDEL', mine, id) == 1 then
    done[#done + 1] = id
    count('taken', task, -1)
  end
end
in_slices('HDEL', jobs, done)
in_slices('HDEL', payloads, done)

for _, change in ipairs(cjson.decode(ARGV[FIRST + 1])) do
  local id, key, notes, delay, letter, is_retry = unpack(change)
  local task, _, rank = about(id)
  if call('HDEL', mine, id) == 1 and task then
    count('taken', task, -1)
    if is_retry then
      local old = id
      id = id_of(reserve_ids(1) + 1)
      call('HSET', payloads, id, call('HGET', payloads, old) or '')
      call('HDEL', payloads, old)
      call('HDEL', jobs, old)
    end
    if letter == cjson.null then
      place(id, task, key, rank, delay, notes)
    else
      record(id, task, key, rank, time, notes)
      call('HSET', letters, id, letter)
      call('ZADD', dead, call('HINCRBY', meta, 'deaths', 1), id)
      count('dead', task, 1)
    end
  end
end
flush()
""")

#: -> rows
RESCUE = owners_script("""
renew()
for _, owner in ipairs(call('ZRANGEBYSCORE', owners, '-inf', time)) do
  local theirs = prefix .. 'taken:' .. owner
  local ids = call('HKEYS', theirs)
  in_slices('HSET', mine, call('HGETALL', theirs))
  forget(owner)
  if #ids > 0 then return rows_of(ids) end
end
return ''
""")

#: -> rows
OWNED = owners_script("""
renew()
call('HSET', prefix .. 'owner:' .. me, 'fence', fence)
return rows_of(call('HKEYS', mine))
""")

LEAVE = owners_script("""
for _, id in ipairs(call('HKEYS', mine)) do
  local task, key, rank, at, notes = about(id)
  if task then
    count('taken', task, -1)
    record(id, task, key, rank, at, notes)
    enqueue(id, task, key, rank)
  end
end
forget(me)
flush()
""")

#: -> {STATE:TASK, jobs, ms until the first of them is or was ready}..., and what owners declare
COUNT = script("""
local counts, found, declared = call('HGETALL', prefix .. 'counts'), {}, {}
for i = 1, #counts, 2 do
  local state, task = counts[i]:match('(.-):(.*)')
  local at
  if state == 'scheduled' then
    at = select(2, head_of(prefix .. 'scheduled:' .. task))
  elseif state == 'ready' then
    at = select(4, about((head_of(prefix .. 'heads:' .. task) or ''):sub(1, 16)))
  end
  found[#found + 1] = {counts[i], counts[i + 1], tostring((at or time) - time)}
end
for i, owner in ipairs(call('ZRANGEBYSCORE', owners, time + 1, '+inf')) do
  declared[i] = call('HGET', prefix .. 'owner:' .. owner, 'tasks') or '[]'
end
return {found, declared}
""")

#: from, to, 'REV' or '', skip, count -> {place among the dead, row, letter}..., within the budget
LETTERS = script("""
local command = ARGV[FIRST + 2] == 'REV' and 'ZREVRANGEBYSCORE' or 'ZRANGEBYSCORE'
local ids = call(command, dead, ARGV[FIRST], ARGV[FIRST + 1], 'WITHSCORES',
                 'LIMIT', ARGV[FIRST + 3], ARGV[FIRST + 4])
local found, budget = {}, BUDGET
for i = 1, #ids, 2 do
  local row, letter = row_of(ids[i]), call('HGET', letters, ids[i])
  if row and letter then
    found[#found + 1], budget = {ids[i + 1], row, letter}, budget - #row - #letter
    if budget <= 0 then break end
  end
end
return found
""")

#: 'replay' or 'purge', then ids joined by spaces -> how many of them were dead
UNBURY = script("""
local found = 0
for id in ARGV[FIRST + 1]:gmatch('%d+') do
  local task, key, rank, _, notes = about(id)
  if call('ZREM', dead, id) == 1 and task then
    found = found + 1
    count('dead', task, -1)
    call('HDEL', letters, id)
    if ARGV[FIRST] == 'replay' then
      place(id, task, key, rank, 0, notes)
    else
      call('HDEL', jobs, id)
      call('HDEL', payloads, id)
    end
  end
end
flush()
return found
""")
