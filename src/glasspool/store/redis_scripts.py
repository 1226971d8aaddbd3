r"""The Redis store's layout, and each step on it as one Lua script.

Every key of a pool starts with `glasspool:{NAME}:`. Redis deletes a key when it becomes empty, so
a pool with no jobs and no owners keeps only the first two.

    meta            hash: version, the last id, the number of deaths, when an owner last called
    changes         a stream of one entry, replaced whenever there may be new work
    jobs            hash: id -> task, key, rank, when it was or will be ready, notes
    payloads        hash: id -> arguments
    counts          hash: STATE:TASK -> number of jobs
    line:N:TASK:KEY sorted set: the ready ids by rank, which is the priority negated
    heads:TASK      sorted set: for each line, its first id joined to its key, by that job's rank
    scheduled:TASK  sorted set: ids by the time that they are due
    dead, letters   sorted set of ids in the order of death, and hash: id -> letter
    owners          sorted set: owners by the end of their lease
    owner:ID        hash: the tasks that it declares, its fence, whether it was excused
    taken:ID        hash: id -> task
    value:KEY       a string that expires

Fields are joined by the byte \255 and rows by \254, neither of which occurs in UTF-8. An id has 16
digits, so ids sort as text. Times are milliseconds on Redis's clock.
"""

from glasspool.redis_connection import SCRIPT_BYTES, Script

VERSION = 1

#: The set of the pool names that have used this database.
POOLS = b"glasspool:pools"

_SHARED = f"""
local VERSION, BUDGET = {VERSION}, {SCRIPT_BYTES}
"""

_SHARED += r"""
local meta, prefix = KEYS[1], KEYS[1]:sub(1, -#'meta' - 1)
local pool, me, lease, fence = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local FIRST = 5  -- The script's own arguments start here.
local jobs, payloads, owners = prefix .. 'jobs', prefix .. 'payloads', prefix .. 'owners'
local dead, letters, mine = prefix .. 'dead', prefix .. 'letters', prefix .. 'taken:' .. me
local time = now()

local version = tonumber(call('HGET', meta, 'version'))
if version and version > VERSION then
  return redis.error_reply('ERR its layout has version ' .. version .. ', and this glasspool ' ..
                           'reads up to version ' .. VERSION .. ': upgrade glasspool')
end

local function register()
  if version then return end
  call('HSET', meta, 'version', VERSION)
  call('SADD', KEYS[2], pool)
end

-- After any delete, a Redis that is out of memory lets the script go on.
local function even_if_full() call('HDEL', meta, '') end

-- Lua unpacks no more than about 8000 values.
local function in_slices(command, key, values)
  for i = 1, #values, 4000 do call(command, key, unpack(values, i, math.min(i + 3999, #values))) end
end

local function append(list, a, b) list[#list + 1] = a; list[#list + 1] = b end

local function id_of(number) return string.format('%016.0f', number) end

-- Returns the number before them. Ids keep up with the clock, so that none comes again after Redis
-- has lost its newest writes.
local function reserve_ids(count)
  local last = math.max(tonumber(call('HGET', meta, 'id') or 0), time * 1000)
  call('HSET', meta, 'id', id_of(last + count))
  return last
end

local function line_of(task, key) return prefix .. 'line:' .. #task .. ':' .. task .. ':' .. key end

-- Returns a job's task, key, rank, time and notes, or nothing if somebody has deleted it.
local function about(id)
  return (call('HGET', jobs, id) or ''):match('^(.-)\255(.-)\255(.-)\255(.-)\255(.*)')
end

-- Returns a job as the client reads it, and the size of its payload.
local function row_of(id)
  local job, payload = call('HGET', jobs, id), call('HGET', payloads, id)
  if job and payload then return id .. '\255' .. job .. '\255' .. payload, #payload end
end

local function rows_of(ids)
  local rows = {}
  for _, id in ipairs(ids) do rows[#rows + 1] = row_of(id) end
  return table.concat(rows, '\254')
end

-- Writes that a script collects here are made in bulk, by `flush`.
local counted, arriving, written = {}, {}, {}

local function count(state, task, by)
  local field = state .. ':' .. task
  counted[field] = (counted[field] or 0) + by
end

local function enqueue(id, task, key, rank)
  local line = line_of(task, key)
  arriving[line] = arriving[line] or {task = task, key = key}
  append(arriving[line], rank, id)
  count('ready', task, 1)
end

local function record(id, task, key, rank, at, notes)
  append(written, id, table.concat({task, key, rank, string.format('%.0f', at), notes}, '\255'))
end

-- The extra millisecond makes up for the rounding of `time`, so that no job starts early.
local function place(id, task, key, rank, delay, notes)
  local at = delay > 0 and math.ceil(time + delay + 1) or time
  record(id, task, key, rank, at, notes)
  if delay <= 0 then return enqueue(id, task, key, rank) end
  call('ZADD', prefix .. 'scheduled:' .. task, at, id)
  count('scheduled', task, 1)
end

local function head_of(line) return unpack(call('ZRANGE', line, 0, 0, 'WITHSCORES')) end

local function list_line(task, key)
  local id, rank = head_of(line_of(task, key))
  if id then call('ZADD', prefix .. 'heads:' .. task, rank, id .. key) end
end

local function flush()
  in_slices('HSET', jobs, written)
  for line, new in pairs(arriving) do
    local head = head_of(line)
    if head then call('ZREM', prefix .. 'heads:' .. new.task, head .. new.key) end
    in_slices('ZADD', line, new)
    list_line(new.task, new.key)
  end
  for field, by in pairs(counted) do
    if call('HINCRBY', prefix .. 'counts', field, by) <= 0 then
      call('HDEL', prefix .. 'counts', field)
    end
  end
  if #written > 0 then call('XADD', prefix .. 'changes', 'MAXLEN', 1, '*', 'by', me) end
  counted, arriving, written = {}, {}, {}
end
"""

_FOR_OWNERS = r"""
-- A call that timed out can still arrive after `owned` has answered. It must then do nothing.
if fence < tonumber(call('HGET', prefix .. 'owner:' .. me, 'fence') or 0) then
  return redis.error_reply('ERR this call was overtaken by a later one')
end
even_if_full()

-- If no owner was heard for a while, Redis was away or its clock jumped, so each gets a new lease.
-- That happens once between two renewals, or short-lived processes would never find a dead owner.
local function renew()
  register()
  if time - tonumber(call('HGET', meta, 'heard') or time) > lease / 2 then
    for _, owner in ipairs(call('ZRANGE', owners, 0, -1)) do
      if call('HSETNX', prefix .. 'owner:' .. owner, 'excused', 1) == 1 then
        call('ZADD', owners, time + lease, owner)
      end
    end
  end
  call('HSET', meta, 'heard', time)
  call('HDEL', prefix .. 'owner:' .. me, 'excused')
  call('ZADD', owners, time + lease, me)
end

local function forget(owner)
  call('ZREM', owners, owner)
  call('DEL', prefix .. 'owner:' .. owner, prefix .. 'taken:' .. owner)
end
"""


def _script(body: str) -> Script:
    return Script(_SHARED + body)


def _owners_script(body: str) -> Script:
    return Script(_SHARED + _FOR_OWNERS + body)


#: the limit or -1, then (task, key, rank, delay, notes) and the payload of each -> how many fit
PUSH = _script(r"""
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
JOIN = _owners_script("""
renew()
call('HSET', prefix .. 'owner:' .. me, 'tasks', ARGV[FIRST])
""")

#: max_bytes, the wants as JSON -> rows
TAKE = _owners_script(r"""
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
SETTLE = _owners_script("""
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
RESCUE = _owners_script("""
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
OWNED = _owners_script("""
renew()
call('HSET', prefix .. 'owner:' .. me, 'fence', fence)
return rows_of(call('HKEYS', mine))
""")

LEAVE = _owners_script("""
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
COUNT = _script("""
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
LETTERS = _script("""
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
UNBURY = _script("""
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
