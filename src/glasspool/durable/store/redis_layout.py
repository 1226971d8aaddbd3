r"""The Redis store's layout, and the Lua that every script on it starts with.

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

from glasspool.durable.redis_connection import SCRIPT_BYTES, Script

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


def script(body: str) -> Script:
    return Script(_SHARED + body)


def owners_script(body: str) -> Script:
    return Script(_SHARED + _FOR_OWNERS + body)
