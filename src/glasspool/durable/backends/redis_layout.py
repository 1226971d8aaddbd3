r"""The Redis back end's layout, and the Lua that every script on it starts with.

Every key of a pool starts with `glasspool:{NAME}:`. None has a TTL, so no `volatile-` policy can
evict one. `|` stands for NUL, which no text holds.

    meta              hash: version, the last seq, when an owner last called, the decision lock
    changes           a stream of one entry, replaced whenever there may be new work
    rows              hash: id -> id|task|key|rank|unique|label|notes|payload|at|state|seq
    tasks             set: the tasks that have had a job or a gate
    index:STATE:TASK  sorted set: the jobs' positions, which `position` makes
    twins:TASK        hash: unique -> the id of the waiting job that has it
    open:TASK         sorted set: for each open line, the rank and seq of its first job, and its key
    closed:TASK       sorted set: the keys of the closed lines that have a job, by when they open
    idle:TASK         sorted set: the keys of the empty lines that have a gate, by when it expires
    gates:TASK        hash: key -> opens|expires|state
    owners            sorted set: owners by the end of their lease
    owner:ID          hash: declares, about, its number of jobs, its fence, whether it was excused
    values            hash

In `index` and `open` every score is 0, so members sort as text. A rank has 20 digits, a seq 16 and
a time 15 for that. Taking a job only moves its position, so its row still says "ready".
"""

import struct
from functools import lru_cache

from glasspool.durable.backends.protocol import StoredJob
from glasspool.durable.redis_connection import SCRIPT_BYTES, Script

VERSION = 2

#: The set of the pool names that have used this database.
POOLS = b"glasspool:pools"

#: The error of a script that finds an earlier layout, or an upgrade that has not finished.
OUTDATED = "OUTDATED"

_SIGN, _ALL_BITS = 1 << 63, (1 << 64) - 1


@lru_cache(1024)
def rank_digits(rank: float) -> str:
    """Turn a rank into digits that sort as ranks do."""
    bits = int.from_bytes(struct.pack(">d", rank + 0.0))  # The sum turns -0.0 into 0.0.
    return f"{bits ^ (_ALL_BITS if bits & _SIGN else _SIGN):020}"


@lru_cache(1024)
def _rank(digits: str) -> float:
    bits = int(digits)
    packed = (bits ^ (_SIGN if bits & _SIGN else _ALL_BITS)).to_bytes(8)
    return float(struct.unpack(">d", packed)[0])


def text_of(reply: bytes) -> str:
    return reply.decode(errors="surrogatepass")


def jobs_of(rows: bytes, taken_by: str = "") -> list[StoredJob]:
    """Parse rows that are joined by NUL. Each ends in its owner, unless `taken_by` names it."""
    fields, width = text_of(rows).split("\0") if rows else [], 11 if taken_by else 12
    columns: list = [fields[column::width] for column in range(width)]  # type: ignore[type-arg]
    columns[3] = map(_rank, columns[3])
    columns[8], columns[10] = map(int, columns[8]), map(int, columns[10])
    if taken_by:
        count = len(columns[0])
        columns[9] = ["taken"] * count
        columns.append([taken_by] * count)
    return list(map(StoredJob._make, zip(*columns, strict=True)))


_READING = f"local VERSION, OUTDATED, STEP_BYTES = {VERSION}, '{OUTDATED}', {SCRIPT_BYTES}"

_READING += r"""
local STEP = 1000  -- The most jobs or lines that a script handles beyond what it was given.
local LAST_TIME, LAST_SEQ = 1e15 - 1, 2 ^ 53

local meta, prefix = KEYS[1], KEYS[1]:sub(1, -#'meta' - 1)
local me, pool, lease, fence = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local arguments = cjson.decode(ARGV[5])  -- The script's own.
local rows, owners = prefix .. 'rows', prefix .. 'owners'
local seconds, microseconds = unpack(call('TIME'))
local time = seconds * 1000 + math.floor(microseconds / 1000)

local version, upgrading, heard = unpack(call('HMGET', meta, 'version', 'upgrading', 'heard'))
if version and tonumber(version) > VERSION then
  return redis.error_reply('ERR its layout has version ' .. version .. ', and this glasspool ' ..
                           'reads up to version ' .. VERSION .. ': upgrade glasspool')
end
local outdated = upgrading or (version and tonumber(version) < VERSION)

-- No owner has been heard for so long that Redis must have been away, or its clock has jumped.
local after_outage = heard and time - heard > lease / 2

local function of(kind, name) return prefix .. kind .. ':' .. name end
local function index(state, task) return prefix .. 'index:' .. state .. ':' .. task end
local function time_digits(at) return string.format('%015.0f', at) end
local function seq_digits(seq) return string.format('%016.0f', seq) end

local function between(key, from, to, count)
  return call('ZRANGE', key, from, to, 'BYLEX', 'LIMIT', 0, count)
end

local function up_to_now(key)
  return call('ZRANGE', key, '-inf', time, 'BYSCORE', 'LIMIT', 0, STEP)
end

-- The positions of scheduled and succeeded jobs whose time has come sort before this one.
local PRESENT = '(' .. time_digits(time + 1)

-- A job's place in the index of its state.
local function position(job)
  if job.state == 'ready' then
    return job.key .. '\0' .. job.rank .. job.seq .. job.at .. '\0' .. job.id
  elseif job.state == 'taken' then
    return job.at .. '\0' .. job.id .. '\0' .. job.owner
  elseif job.state == 'dead' then
    return time_digits(LAST_TIME - job.at) .. seq_digits(LAST_SEQ - job.seq) .. '\0' .. job.id
  end
  return job.at .. job.seq .. '\0' .. job.id
end

local function id_at(place, state)
  return place:match(state == 'ready' and '%z.-%z(.*)' or '%z(%Z*)')
end

-- These cut parts out of a ready job's position, which is quicker than parsing it.
local function order_in(place, key) return place:sub(#key + 2, #key + 37) end
local function at_and_id_in(place, key) return place:sub(#key + 38) end
local function id_in(place, key) return place:sub(#key + 54) end

local function first_in_line(task, key)
  return between(index('ready', task), '[' .. key .. '\0', '(' .. key .. '\1', 1)[1]
end

local function first_due(task)
  local place = between(index('scheduled', task), '-', '+', 1)[1]
  return place and tonumber(place:sub(1, 15))
end

-- Returns the key of the closed line that opens first, and its time.
local function first_closed(task)
  return unpack(call('ZRANGE', of('closed', task), 0, 0, 'WITHSCORES'))
end

local function row_of(job, state)
  return table.concat({job.id, job.task, job.key, job.rank, job.unique, job.label, job.notes,
                       job.payload, job.at, state, job.seq}, '\0')
end

local function reply_of(job) return row_of(job, job.state) .. '\0' .. job.owner end

local function load(id)
  local row, job, start = call('HGET', rows, id), {owner = ''}
  if not row then return nil end
  job.id, job.task, job.key, job.rank, job.unique, job.label, job.notes, start =
    row:match('^(%Z*)%z(%Z*)%z(%Z*)%z(%Z*)%z(%Z*)%z(%Z*)%z(%Z*)%z()')
  local stop = row:find('\0', start, true)
  job.payload = row:sub(start, stop - 1)
  job.at, job.state, job.seq = row:match('(%d+)%z(%a+)%z(%d+)', stop)
  if job.state == 'ready' then
    local stem = job.at .. '\0' .. id
    local place = between(index('taken', job.task), '[' .. stem .. '\0', '(' .. stem .. '\1', 1)[1]
    if place then job.state, job.owner = 'taken', place:sub(#stem + 2) end
  end
  return job
end
"""

_WRITING = r"""
-- After any delete, a Redis that is out of memory lets the script go on.
local function even_if_full() call('HDEL', meta, '') end

local function register()
  if version then return end
  version = VERSION
  call('HSET', meta, 'version', VERSION)
  call('SADD', KEYS[2], pool)
end

-- Lua unpacks no more than about 8000 values.
local function in_slices(command, key, values)
  for i = 1, #values, 4000 do call(command, key, unpack(values, i, math.min(i + 3999, #values))) end
end

-- `flush` writes what these gather. `merged` has a task's name for each job that met its twin.
local changed_lines, new_tasks, last_seq, news, merged = {}, {}, nil, false, {}

-- A seq keeps up with the clock, so that the order holds after Redis has lost its newest writes.
local function next_seq()
  last_seq = (last_seq or math.max(call('HGET', meta, 'id') or 0, time * 1000)) + 1
  return seq_digits(last_seq)
end

-- The extra millisecond makes up for the rounding of `time`, so that no job starts early.
local function time_after(delay)
  return time_digits(delay > 0 and math.min(time + math.ceil(delay * 1000) + 1, LAST_TIME) or time)
end

-- Call this before a line or its gate changes. `head` saves a look-up, if the caller has it.
local function will_change(task, key, head)
  local name = task .. '\0' .. key
  changed_lines[name] = changed_lines[name] or {task, key, head or first_in_line(task, key)}
end

local function gate_of(task, key)
  return (call('HGET', of('gates', task), key) or ''):match('^(.-)%z(.-)%z(.*)')
end

local function set_gate(task, key, state, opens, expires)
  will_change(task, key)
  new_tasks[task] = true
  call('HSET', of('gates', task), key, string.format('%.0f', opens) .. '\0' ..
       string.format('%.0f', expires) .. '\0' .. state)
end

-- Lists a line as open, closed or idle.
local function relist(task, key, old_head)
  local head, opens, expires = first_in_line(task, key), gate_of(task, key)
  if head == old_head and not opens then return end
  if old_head then call('ZREM', of('open', task), order_in(old_head, key) .. key) end
  if opens then call('ZREM', of(old_head and 'closed' or 'idle', task), key) end
  if head and opens and tonumber(opens) > time then
    call('ZADD', of('closed', task), opens, key)
  elseif head then
    call('ZADD', of('open', task), 0, order_in(head, key) .. key)
  elseif opens then
    call('ZADD', of('idle', task), expires, key)
  end
end

local function flush()
  for _, line in pairs(changed_lines) do relist(line[1], line[2], line[3]) end
  for task in pairs(new_tasks) do call('SADD', prefix .. 'tasks', task) end
  if last_seq then call('HSET', meta, 'id', seq_digits(last_seq)) end
  if news then call('XADD', prefix .. 'changes', 'MAXLEN', 1, '*', 'by', me) end
  changed_lines, new_tasks, last_seq, news = {}, {}, nil, false
end

local function is_waiting(job) return job.state == 'ready' or job.state == 'scheduled' end

local function twin_of(job)
  return job.unique ~= '' and is_waiting(job) and call('HGET', of('twins', job.task), job.unique)
end

local function count_jobs(owner, by) call('HINCRBY', of('owner', owner), 'jobs', by) end

local function insert(job)
  if job.state == 'ready' then will_change(job.task, job.key) end
  if job.state == 'taken' then count_jobs(job.owner, 1) end
  call('HSET', rows, job.id, row_of(job, job.state == 'taken' and 'ready' or job.state))
  call('ZADD', index(job.state, job.task), 0, position(job))
  new_tasks[job.task] = true
  if not is_waiting(job) then return end
  if job.unique ~= '' then call('HSET', of('twins', job.task), job.unique, job.id) end
  news = true
end

local function remove(job)
  if job.state == 'ready' then will_change(job.task, job.key) end
  if job.state == 'taken' then count_jobs(job.owner, -1) end
  call('HDEL', rows, job.id)
  call('ZREM', index(job.state, job.task), position(job))
  if job.unique ~= '' and is_waiting(job) then call('HDEL', of('twins', job.task), job.unique) end
end

-- Makes a job of a list that starts with the first eight fields of a row.
local function job_of(fields)
  local job = {owner = ''}
  job.id, job.task, job.key, job.rank, job.unique, job.label, job.notes, job.payload =
    unpack(fields)
  return job
end

-- After an outage each owner gets a new lease. That happens once between two of its renewals, or
-- short-lived processes would never find a dead owner.
local function renew()
  register()
  for _, owner in ipairs(after_outage and call('ZRANGE', owners, 0, -1) or {}) do
    if call('HSETNX', of('owner', owner), 'excused', 1) == 1 then
      call('ZADD', owners, time + lease, owner)
    end
  end
  call('HSET', meta, 'heard', time)
  call('HDEL', of('owner', me), 'excused')
  call('ZADD', owners, time + lease, me)
end
"""

_CURRENT_ONLY = "if outdated then return redis.error_reply(OUTDATED .. ' layout') end\n"


def reading(body: str) -> Script:
    """Make a script that only reads."""
    return Script(_READING + _CURRENT_ONLY + body, read_only=True)


def writing(body: str, guard: str = _CURRENT_ONLY) -> Script:
    """Make a script that replies with what its body returns, and with `merged`."""
    main = f"local reply = (function() {body} end)() flush() return {{reply or false, merged}}"
    return Script(_READING + guard + _WRITING + main)
