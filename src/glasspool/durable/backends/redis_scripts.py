"""Each step of the Redis back end as one Lua script, on the helpers of `redis_layout`."""

from glasspool.durable.backends.redis_layout import reading, writing

#: Returns the ids of the jobs that fit, or nothing if a value is not as expected.
PUSH = writing(r"""
local jobs, limit, values, expect = unpack(arguments)
for name, value in pairs(expect) do
  if (call('HGET', prefix .. 'values', name) or cjson.null) ~= value then return nil end
end
if #jobs == 0 then even_if_full() end
call('HSET', meta, 'id', next_seq())  -- A full Redis refuses this first write.
register()
for name, value in pairs(values) do
  news = true
  if value == cjson.null then call('HDEL', prefix .. 'values', name)
  else call('HSET', prefix .. 'values', name, value) end
end

local room, ids = limit or math.huge, {}
for _, task in ipairs(limit and call('SMEMBERS', prefix .. 'tasks') or {}) do
  room = room - call('ZCARD', index('ready', task)) - call('ZCARD', index('scheduled', task))
end
for i, fields in ipairs(jobs) do
  local job, delay = job_of(fields), fields[9]
  job.state = delay > 0 and 'scheduled' or 'ready'
  local twin = twin_of(job)
  twin = twin and load(twin)
  if twin then
    twin.label, twin.notes, twin.payload = job.label, job.notes, job.payload
    call('HSET', rows, twin.id, row_of(twin, twin.state))
    merged[#merged + 1] = job.task
  elseif call('HEXISTS', rows, job.id) == 0 then
    if room <= 0 then break end
    job.at, job.seq, room = time_after(delay), next_seq(), room - 1
    insert(job)
  end
  ids[i] = (twin or job).id
end
return table.concat(ids, '\0')
""")

_CHANGING = """
even_if_full()

local function apply(id, old_state, old_owner, state, notes, delay, in_place)
  local job = load(id)
  if not job or job.state ~= old_state or job.owner ~= old_owner then return 0 end
  remove(job)
  if state == cjson.null then return 1 end
  job.state, job.notes, job.owner = state, notes, ''
  if delay > 0 or not in_place then job.at = time_after(delay) end
  if not in_place then job.seq = next_seq() end
  if twin_of(job) then merged[#merged + 1] = job.task else insert(job) end
  return 1
end
"""

_EDIT = """
local changes = unpack(arguments)
local applied = 0
for _, change in ipairs(changes) do applied = applied + apply(unpack(change)) end
return applied
"""
EDIT = writing(_CHANGING + _EDIT)

_TAKING = r"""
-- A call that timed out can still arrive after a later one has answered. It must then do nothing.
if fence < tonumber(call('HGET', of('owner', me), 'fence') or 0) then
  error({err = 'ERR this call was overtaken by a later one'})
end

local taken, moves = {}, {}

local function take(task, key, place, row)
  moves[task] = moves[task] or {ready = {}, taken = {}}
  local from, to = moves[task].ready, moves[task].taken
  from[#from + 1], taken[#taken + 1] = place, row
  local n = #to
  to[n + 1], to[n + 2] = '0', at_and_id_in(place, key) .. '\0' .. me
  local start = #place + #task - 28  -- In the row, `unique` follows the id, task, key and rank.
  if row:byte(start) ~= 0 then call('HDEL', of('twins', task), row:match('%Z*', start)) end
end

-- Writes what `take` gathered. Returns the rows, and the time until a wanted task has more.
local function finish(wants)
  for task, move in pairs(moves) do
    in_slices('ZREM', index('ready', task), move.ready)
    in_slices('ZADD', index('taken', task), move.taken)
  end
  if #taken > 0 then count_jobs(me, #taken) end
  flush()
  local due = LAST_TIME
  for _, want in ipairs(wants) do
    due = math.min(due, first_due(want[1]) or due, select(2, first_closed(want[1])) or due)
  end
  return table.concat(taken, '\0'), due < LAST_TIME and math.max(due - time, 0)
end
"""

_MERGING = r"""
-- Iterates over a range of a sorted set, and reads it in pages that grow.
local function range(key, from, to, most)
  local page, size, i = {}, 0, 0
  return function()
    if i == size and most > 0 then
      size, i = math.min(size * 4 + 2, most, STEP), 0
      page, most = between(key, from, to, size), most - size
      from = '(' .. (page[size] or '')
    end
    i = i + 1
    return page[i]
  end
end

-- A heap of cursors, by the rank and seq that each has come to.
local heap = {}

local function heap_add(cursor)
  local i = #heap + 1
  while i > 1 do
    local parent = (i - i % 2) / 2
    if heap[parent].order <= cursor.order then break end
    heap[i], i = heap[parent], parent
  end
  heap[i] = cursor
end

local function heap_pop()
  local top, last = heap[1], table.remove(heap)
  local size, i = #heap, 1
  while 2 * i <= size do
    local child = 2 * i
    if child < size and heap[child + 1].order < heap[child].order then child = child + 1 end
    if last.order <= heap[child].order then break end
    heap[i], i = heap[child], child
  end
  if size > 0 then heap[i] = last end
  return top
end

-- Moves a cursor on. One with a key goes through that line, and one without through open lines.
local function advance(cursor)
  cursor.place = cursor.next()
  if not cursor.place then return end
  cursor.order = cursor.key and order_in(cursor.place, cursor.key) or cursor.place:sub(1, 36)
  heap_add(cursor)
end

local function enter_line(want, key)
  local task, _, per_key, rooms = unpack(want)
  local room = rooms[key] or per_key
  rooms[key] = 0  -- No line is entered twice.
  local cursor = {want = want, key = key}
  cursor.next = range(index('ready', task), '[' .. key .. '\0', '(' .. key .. '\1', room)
  advance(cursor)
  cursor.head = cursor.place
end

local function enter_task(want, lines)
  advance({want = want, next = range(of('open', want[1]), '-', '+', math.huge)})
  for _, line in ipairs(lines) do
    if line[1] == want[1] then enter_line(want, line[2]) end
  end
end
"""

#: Settles, promotes and reads. It returns the rows that it took, the time until there is more,
#: whether another owner is deciding, and the watched value. If it took the lock, an offer follows.
_TURN = r"""
local done, changes, wants, limit, max_bytes, lines, hold, watch = unpack(arguments)
if #wants + #lines > 0 or call('ZSCORE', owners, me) then renew() end

for task, places in pairs(done) do
  for first = 1, #places, STEP do
    local mine, ids = {}, {}
    local scores = call('ZMSCORE', index('taken', task),
                        unpack(places, first, math.min(first + STEP - 1, #places)))
    for i, score in ipairs(scores) do
      local place = places[first + i - 1]
      if score then mine[#mine + 1], ids[#ids + 1] = place, place:sub(17, -#me - 2) end
    end
    if #ids > 0 then
      count_jobs(me, -call('ZREM', index('taken', task), unpack(mine)))
      call('HDEL', rows, unpack(ids))
    end
  end
end
for _, change in ipairs(changes) do apply(unpack(change)) end

-- A program may declare hundreds of tasks, of which few have a waiting job.
for i = #wants, 1, -1 do
  local ready, scheduled = index('ready', wants[i][1]), index('scheduled', wants[i][1])
  if call('ZCARD', ready) + call('ZCARD', scheduled) == 0 then table.remove(wants, i) end
end

-- Jobs that are due go to the back of their lines, in the order in which they fell due.
local due, task_at, budget = {}, {}, STEP_BYTES
for _, want in ipairs(wants) do
  for _, place in ipairs(between(index('scheduled', want[1]), '-', PRESENT, STEP)) do
    due[#due + 1], task_at[place] = place, want[1]
  end
  for _, key in ipairs(up_to_now(of('closed', want[1]))) do will_change(want[1], key) end
end
table.sort(due)
for i, place in ipairs(due) do
  if i > STEP or budget <= 0 then break end
  local job = load(id_at(place))
  call('ZREM', index('scheduled', task_at[place]), place)
  if job then
    job.state, job.seq, budget = 'ready', next_seq(), budget - #job.payload
    insert(job)
  end
end
flush()

local locked = tonumber(call('HGET', meta, 'locked_until') or 0) > time
local blocked = locked and #lines > 0
for _, want in ipairs(wants) do
  if not (locked and want[2]) then enter_task(want, lines)
  elseif limit > 0 and call('ZCARD', of('open', want[1])) > 0 then blocked = true end
end

local offered, gated, left = {}, lines, limit
while left > 0 and heap[1] and (max_bytes > 0 or left == limit) do
  local cursor = heap_pop()
  local task, key, place = cursor.want[1], cursor.key, cursor.place
  local row = key and call('HGET', rows, id_in(place, key))
  if not key then
    enter_line(cursor.want, place:sub(37))
  elseif not row then  -- Somebody has deleted the row by hand.
    will_change(task, key, cursor.head)
    call('ZREM', index('ready', task), place)
  elseif cursor.want[2] then
    if place == cursor.head then gated[#gated + 1] = {task, key} end
    offered[#offered + 1] = row .. '\0'
  else
    if place == cursor.head then will_change(task, key, place) end
    take(task, key, place, row)
  end
  if row then left, max_bytes = left - 1, max_bytes - #row end
  advance(cursor)
end

local taken_rows, due_in = finish(wants)
local watched = call('HGET', prefix .. 'values', watch)
if locked or #gated == 0 then return {taken_rows, due_in, blocked and 1 or 0, watched} end
call('HSET', meta, 'locked_by', me, 'locked_until', time + hold)
local gates = {}
for _, line in ipairs(gated) do
  local _, _, state = gate_of(line[1], line[2])
  if state then gates[#gates + 1] = line[1] .. '\0' .. line[2] .. '\0' .. state end
end
local everyone = call('ZRANGE', owners, 0, -1)
return {taken_rows, due_in, 0, watched, time, table.concat(offered, '\0'), gates, everyone}
"""
TURN = writing(_TAKING + _CHANGING + _MERGING + _TURN)

#: Writes a decision and unlocks. It returns nothing if this owner has lost the lock meanwhile.
_DECIDE = """
local granted, gates, notify, wants = unpack(arguments)
even_if_full()
local holder, deadline = unpack(call('HMGET', meta, 'locked_by', 'locked_until'))
if holder ~= me or tonumber(deadline) <= time then return nil end
call('HDEL', meta, 'locked_by', 'locked_until')
renew()
for _, job in ipairs(granted) do
  local task, key, place = unpack(job)
  -- The row is read again, since a twin's push may have changed it.
  local row = call('ZSCORE', index('ready', task), place)
              and call('HGET', rows, id_in(place, key))
  if row then
    will_change(task, key)
    take(task, key, place, row)
  end
end
for _, gate in ipairs(gates) do set_gate(unpack(gate)) end
news = notify
return {finish(wants)}
"""
DECIDE = writing(_TAKING + _DECIDE)

#: Shuts out this owner's earlier turns, and frees the decision lock if one of them left it taken.
FENCE = writing("""
even_if_full()
renew()
if fence > tonumber(call('HGET', of('owner', me), 'fence') or 0) then
  call('HSET', of('owner', me), 'fence', fence)
  if call('HGET', meta, 'locked_by') == me then call('HDEL', meta, 'locked_by', 'locked_until') end
end
""")

#: Opens some of a task's gates, and returns the cursor for the rest.
REOPEN = writing("""
local task, keys, cursor = unpack(arguments)
call('HDEL', meta, 'locked_by', 'locked_until')  -- A decision under way may use the old limits.
if not keys then
  local scan = call('HSCAN', of('gates', task), cursor, 'COUNT', STEP / 2)
  cursor, keys = scan[1], {}
  for i = 1, #scan[2], 2 do keys[#keys + 1] = scan[2][i] end
end
for _, key in ipairs(keys) do
  local opens, expires, state = gate_of(task, key)
  if opens and tonumber(opens) > time then
    set_gate(task, key, state, 0, expires)
    news = true
  end
end
return cursor
""")

RENEW = writing("""
local declares, about = unpack(arguments)
even_if_full()
renew()
call('HSET', of('owner', me), 'declares', declares, 'about', about)
""")

FORGET = writing("""
local owner = unpack(arguments)
even_if_full()
if owner ~= me then
  if call('ZSCORE', owners, me) then renew() end
  if tonumber(call('ZSCORE', owners, owner) or 0) > time then return nil end
end
if tonumber(call('HGET', of('owner', owner), 'jobs') or 0) > 0 then return nil end
call('ZREM', owners, owner)
call('DEL', of('owner', owner))
""")

#: Drops some expired successes and gates, and returns 1 if there may be more.
TIDY = writing("""
local dropped = 0
for _, task in ipairs(call('SMEMBERS', prefix .. 'tasks')) do
  local places, ids = between(index('succeeded', task), '-', PRESENT, STEP), {}
  for i, place in ipairs(places) do ids[i] = id_at(place) end
  in_slices('HDEL', rows, ids)
  in_slices('ZREM', index('succeeded', task), places)
  local keys = up_to_now(of('idle', task))
  in_slices('HDEL', of('gates', task), keys)
  in_slices('ZREM', of('idle', task), keys)
  dropped = dropped + #ids + #keys
  if dropped >= STEP then return 1 end
end
""")

#: Returns the time, each task with the fields of its `TaskCount`, the owners and the values.
SURVEY = reading("""
local counts, known = {}, {}
for _, task in ipairs(call('SMEMBERS', prefix .. 'tasks')) do
  local count = {task}
  for n, state in ipairs({'ready', 'scheduled', 'taken', 'dead'}) do
    count[n + 1] = call('ZCARD', index(state, task))
  end
  count[6] = call('ZLEXCOUNT', index('succeeded', task), PRESENT, '+')
  local open, key, opens = between(of('open', task), '-', '+', 1)[1], first_closed(task)
  if open then key, opens = open:sub(37), time end
  local head = key and first_in_line(task, key)
  count[7] = head and tonumber(at_and_id_in(head, key):sub(1, 15)) or false
  count[8] = first_due(task) or false
  count[9] = opens and math.min(opens, LAST_TIME) or false
  if math.max(unpack(count, 2, 6)) > 0 then counts[#counts + 1] = count end
end
-- An owner must not take for silent the others whom its next renewal will excuse.
local excusing = after_outage and call('ZSCORE', owners, me)
for i, owner in ipairs(call('ZRANGE', owners, 0, -1)) do
  local declares, excused = unpack(call('HMGET', of('owner', owner), 'declares', 'excused'))
  local live = tonumber(call('ZSCORE', owners, owner)) > time or (excusing and not excused)
  known[i] = {owner, live and 1 or 0, declares or ''}
end
return {time, counts, known, call('HGETALL', prefix .. 'values')}
""")

MEMBERS = reading("""
local found = {}
for i, owner in ipairs(call('ZRANGE', owners, time + 1, '+inf', 'BYSCORE')) do
  found[i] = {owner, call('HGET', of('owner', owner), 'about') or ''}
end
return found
""")

GET = reading(r"""
local ids = unpack(arguments)
local found = {}
for _, id in ipairs(ids) do
  local job = load(id)
  if job and (job.state ~= 'succeeded' or tonumber(job.at) > time) then
    found[#found + 1] = reply_of(job)
  end
end
return table.concat(found, '\0')
""")

#: Looks at some jobs. Returns the matches' positions and rows, and the last position that it saw.
FIND = reading(r"""
local task, state, label, after, limit = unpack(arguments)
local from = after and '(' .. after or state == 'succeeded' and PRESENT or '-'
local places, found, last, budget = {}, {}, false, STEP_BYTES
local most = label and STEP or math.min(limit, STEP)
for _, place in ipairs(between(index(state, task), from, '+', most)) do
  local id = id_at(place, state)
  local row = call('HGET', rows, id) or ''
  -- Most rows do not hold the label anywhere, and need not be parsed.
  local job = row:find(label or '', 1, true) and load(id)
  if job and job.label:find(label or '', 1, true) then
    places[#places + 1], found[#found + 1] = place, reply_of(job)
  end
  last, budget = place, budget - #row
  if #found == limit or budget <= 0 then break end
end
return {places, table.concat(found, '\0'), last}
""")
