r"""Moves a pool from layout 1 to layout 2, in short steps that any process may repeat or resume.

The first step raises the version, which shuts out the processes that know only layout 1. Each job
then leaves these keys in the same script that adds it to the new ones:

    jobs, payloads, letters   hashes by id. A job is task, key, rank, at and notes, joined by \255.
    line:N:TASK:KEY, heads:TASK, scheduled:TASK, dead, taken:OWNER   what state each job is in
    value:KEY                 a string, which is left to expire

Owners keep their leases, so a job that an old process is running is not taken from it at once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from glasspool.durable.backends.protocol import StoredJob
from glasspool.durable.backends.redis_layout import rank_digits, text_of, writing
from glasspool.durable.backends.upgrade import upgrade_job, upgrade_value
from glasspool.durable.redis_connection import Script

_step = partial(writing, guard="")

_READ_JOBS = _step(r"""
local cursor = unpack(arguments)
if not outdated then return {'0', {}} end
even_if_full()
-- A user who lacks the rights for a later step fails here, before any change.
call('SCAN', 0, 'COUNT', 1)
call('PTTL', meta)
call('HSET', meta, 'version', VERSION, 'upgrading', 1)

local scan = call('HSCAN', prefix .. 'jobs', cursor, 'COUNT', STEP / 2)
local everyone, found, budget = call('ZRANGE', owners, 0, -1), {}, STEP_BYTES
for i = 1, #scan[2], 2 do
  if budget <= 0 then return {cursor, found, 1} end
  local id, about, state, owner = scan[2][i], scan[2][i + 1], 'ready', ''
  local task, key = about:match('^(.-)\255(.-)\255')
  local payload = call('HGET', prefix .. 'payloads', id) or ''
  local letter = call('HGET', prefix .. 'letters', id)
  if letter then state = 'dead'
  elseif call('ZSCORE', of('scheduled', task), id) then state = 'scheduled'
  elseif not call('ZSCORE', of('line', #task .. ':' .. task .. ':' .. key), id) then
    for _, each in ipairs(everyone) do
      if call('HEXISTS', of('taken', each), id) == 1 then state, owner = 'taken', each end
    end
  end
  found[#found + 1] = {id .. '\255' .. about, payload, state, owner, letter}
  budget = budget - #payload
end
return {scan[1], found, scan[1] ~= '0' and 1 or false}
""")

#: A job that comes with the id, task and key that it had is moved. Another is added if it is new.
_WRITE_JOBS = _step("""
local jobs = unpack(arguments)
if not upgrading then return nil end
even_if_full()
for _, fields in ipairs(jobs) do
  local job, id, task, key = job_of(fields), unpack(fields, 13)
  job.at, job.state, job.owner = time_digits(fields[9]), fields[10], fields[12]
  job.seq = id or next_seq()
  if not id then
    if not load(job.id) then insert(job) end
  elseif call('HDEL', prefix .. 'jobs', id) == 1 then
    for _, hash in ipairs({'payloads', 'letters', 'taken:' .. job.owner}) do
      call('HDEL', prefix .. hash, id)
    end
    local line = 'line:' .. #task .. ':' .. task .. ':' .. key
    for _, set in ipairs({'dead', 'scheduled:' .. task, line}) do
      call('ZREM', prefix .. set, id)
    end
    call('ZREM', of('heads', task), id .. key)
    insert(job)
  end
end
""")

_READ_VALUES = _step("""
local cursor = unpack(arguments)
if not upgrading then return {'0', {}} end
-- A pool's name is quoted in its prefix, so the prefix holds no wildcard.
local scan, found = call('SCAN', cursor, 'MATCH', of('value', '*'), 'COUNT', STEP / 2), {}
for _, key in ipairs(scan[2]) do
  local name, value = key:sub(#of('value', '') + 1), call('GET', key)
  if value then found[#found + 1] = {name, value, time + call('PTTL', key)} end
end
return {scan[1], found, scan[1] ~= '0' and 1 or false}
""")

_FINISH = _step("""
if not upgrading or call('HLEN', prefix .. 'jobs') > 0 then return nil end
call('DEL', prefix .. 'counts')
call('HDEL', meta, 'upgrading', 'deaths')
""")


def upgrade(run: Callable[..., Any], value: Callable[[str], str | None]) -> None:
    """Move every job, and then every kept value. `run` runs a script of the pool."""

    def move(read: Script, convert: Callable[..., list[Any] | None]) -> None:
        cursor, more = b"0", [True]
        while any(more):
            cursor, found, *more = run(read, cursor.decode())
            if jobs := [job for each in found if (job := convert(*each))]:
                run(_WRITE_JOBS, jobs)

    def from_job(about: bytes, *texts: bytes | None) -> list[Any]:
        id, task, key, rank, at, notes = map(text_of, about.split(b"\xff"))
        rest: list[Any] = [None if text is None else text_of(text) for text in texts]
        payload, state, owner, letter = rest
        fields = id, task, key, float(rank), "", "", notes, payload, int(at), state, int(id), owner
        return [*_fields(upgrade_job(StoredJob(*fields), letter, value)), id, task, key]

    def from_value(key: bytes, text: bytes, expires: int) -> list[Any] | None:
        job = upgrade_value(text_of(key), text_of(text), expires)
        return None if job is None else _fields(job)

    move(_READ_JOBS, from_job)
    move(_READ_VALUES, from_value)
    run(_FINISH)


def _fields(job: StoredJob) -> list[Any]:
    # Layout 1 allowed NUL in a label, and here it would end the field.
    return [*job[:3], rank_digits(job.rank), job.unique, job.label.replace("\0", ""), *job[6:]]
