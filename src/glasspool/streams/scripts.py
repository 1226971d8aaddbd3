"""The steps that must be atomic, in Lua.

A script's reply also has one shape, whatever protocol the client speaks. Each adds an entry's
new copy before it removes the old one. Entries are read a few at a time against a budget of
bytes, because nothing tells their size beforehand.
"""

from glasspool.durable.redis_connection import SCRIPT_BYTES, Script

#: The made-up consumer that holds the entries which were given back.
RETURNED = b"glasspool:returned"
#: What the name of each key's line starts with. See lines.py.
LINE = b"glasspool:line:"

_PRELUDE = f"""
local RETURNED, LINE, budget = '{RETURNED.decode()}', '{LINE.decode()}', {SCRIPT_BYTES}
local stream, dead = KEYS[1], KEYS[2]
local group, me = ARGV[1], ARGV[2]

-- A dead entry starts with this many names and values of ours. The entry's own follow.
local OURS = 16

local function spend(fields)
  for i = 1, #fields do budget = budget - #fields[i] end
  return fields
end

local function fields_of(key, id)
  local found = call('XRANGE', key, id, id)[1]
  return found and spend(found[2])
end

-- Iterates over the dead entries from `from` back to `to`, while the budget lasts.
local function dead_entries(from, to)
  return function()
    local found = budget > 0 and call('XREVRANGE', dead, from, to, 'COUNT', 1)[1]
    if not found then return nil end
    from = '(' .. found[1]
    return found[1], spend(found[2])
  end
end

local function owner_of(id)
  local found = call('XPENDING', stream, group, id, id, 1)[1]
  return found and found[2]
end

-- Leave an entry pending and so old that any consumer claims it at once.
local function offer(id, deliveries, holder)
  call('XCLAIM', stream, group, holder or RETURNED, 0, id,
       'TIME', 1, 'RETRYCOUNT', deliveries, 'FORCE', 'JUSTID')
end

local function named(flat)
  local map = {{}}
  for i = 1, #flat, 2 do map[flat[i]] = flat[i + 1] end
  return map
end

local function about_group()
  for _, flat in ipairs(call('XINFO', 'GROUPS', stream)) do
    local about = named(flat)
    if about.name == group then return about end
  end
end

-- The consumers that hold entries, and apart from them the lines that do.
local function holders()
  local consumers, lines = {{}}, {{}}
  for _, flat in ipairs(call('XINFO', 'CONSUMERS', stream, group)) do
    local one = named(flat)
    local kind = one.name:sub(1, #LINE) == LINE and lines or consumers
    if one.pending > 0 then kind[#kind + 1] = one end
  end
  return consumers, lines
end
"""


def _script(body: str) -> Script:
    """Make a script. The `#:` comment above each one reads "its arguments -> its reply"."""
    return Script(_PRELUDE + body)


#: -> whether the group had to be made.
#: The script also tries what an old server or an ACL would refuse.
JOIN = _script("""
for _, key in ipairs({stream, dead}) do
  local kind = call('TYPE', key).ok
  if kind ~= 'stream' and kind ~= 'none' then
    return redis.error_reply('WRONGTYPE the key ' .. key .. ' holds a ' .. kind .. ', not a stream')
  end
end
local missing = call('EXISTS', stream) == 0 or not about_group()
if missing then call('XGROUP', 'CREATE', stream, group, '0', 'MKSTREAM') end
call('XPENDING', stream, group, 'IDLE', 0, '-', '+', 1)
call('XACK', stream, group, '0-0')
return missing and 1 or 0
""")

#: count, two separators -> the entries and, if those were all, the id to watch after.
#: Small entries come as one string, since parsing a nested reply costs more than a quick job.
#: Large ones come as {id, fields}..., since joining them would keep Redis busy.
READ = _script("""
local rows, most, last, largest = {}, tonumber(ARGV[3]), '', 1
local whole, parts = budget, 0
while #rows < most and budget > 0 do
  -- The first entry tells the size. Then read as many as should fit, but 16 at most.
  local count = #rows == 0 and 1 or math.min(most - #rows, 16, math.ceil(budget / largest))
  local reply = call('XREADGROUP', 'GROUP', group, me, 'COUNT', count, 'STREAMS', stream, '>')
  local entries = reply and reply[1][2] or {}
  for _, entry in ipairs(entries) do
    local before = budget
    rows[#rows + 1], parts = entry, parts + #spend(entry[2])
    largest = math.max(largest, before - budget)
  end
  if #entries < count then
    last = about_group()['last-delivered-id']
    break
  end
end
if whole - budget > 1000 * parts then return {rows, last} end
for i, entry in ipairs(rows) do rows[i] = entry[1] .. ARGV[4] .. table.concat(entry[2], ARGV[4]) end
return {table.concat(rows, ARGV[5]), last}
""")

#: count, idle ms, a line or '', the first and last delivery of a suspect, how many suspects to take
#: -> {id, fields, deliveries}..., the ids that were trimmed away, and whether there may be more
CLAIM = _script("""
local claimed, trimmed, room, suspects = {}, {}, tonumber(ARGV[3]), tonumber(ARGV[8])
for _, holder in ipairs(ARGV[5] ~= '' and {{name = ARGV[5]}} or holders()) do
  local found = call('XPENDING', stream, group, 'IDLE', ARGV[4], '-', '+', room, holder.name)
  for _, idle in ipairs(found) do
    local id, delivery = idle[1], idle[4] + 1
    local suspect = delivery >= tonumber(ARGV[6]) and delivery <= tonumber(ARGV[7])
    if suspect then suspects = suspects - 1 end
    if not suspect or suspects >= 0 then
      local fields = fields_of(stream, id)
      if fields then
        call('XCLAIM', stream, group, me, 0, id, 'RETRYCOUNT', delivery, 'JUSTID')
        claimed[#claimed + 1] = {id, fields, delivery}
      else
        call('XACK', stream, group, id)
        trimmed[#trimmed + 1] = id
      end
      room = room - 1
    end
    if room == 0 or budget <= 0 then return {claimed, trimmed, 1} end
  end
end
return {claimed, trimmed, 0}
""")

#: ms, the ids that it holds -> gives back those delivered to it in the last ms that it never got
RECOVER = _script("""
local held = {}
for i = 4, #ARGV do held[ARGV[i]] = true end
for _, one in ipairs(call('XPENDING', stream, group, '-', '+', #ARGV + 10000, me)) do
  if not held[one[1]] and one[3] <= tonumber(ARGV[3]) then
    offer(one[1], math.max(one[4] - 1, 0))
  end
end
""")

#: ids -> those that another consumer has claimed
RENEW = _script("""
local lost = {}
for i = 3, #ARGV do
  local owner = owner_of(ARGV[i])
  if owner == me then
    call('XCLAIM', stream, group, me, 0, ARGV[i], 'JUSTID')
  elseif owner then
    lost[#lost + 1] = ARGV[i]
  end
end
return lost
""")

#: id, deliveries and who is to hold it, for each
GIVE_BACK = _script("""
for i = 3, #ARGV, 3 do
  if owner_of(ARGV[i]) == me then offer(ARGV[i], ARGV[i + 1], ARGV[i + 2]) end
end
""")

#: id, our fields, perhaps the entry's own -> the dead entry's id, '' if the entry is not
#: ours to bury, or nil if it was trimmed while it ran and its own fields must be sent
BURY = _script("""
local id, owner = ARGV[3], owner_of(ARGV[3])
local own = fields_of(stream, id)
if owner ~= me and (owner or own) then return '' end
if not own then
  if #ARGV == 3 + OURS then return false end
  local looked = 0
  for dead_id, fields in dead_entries('+', '-') do  -- A lost reply may have hidden its burial.
    looked = looked + 1
    if owner or looked > 100 then break end
    if fields[2] == ARGV[5] then return dead_id end
  end
end
local fields = ARGV
for i, part in ipairs(own or {}) do fields[3 + OURS + i] = part end
local last = #fields <= 7900 and #fields or 3 + OURS  -- Lua unpacks no more than about 8000.
local dead_id = call('XADD', dead, '*', unpack(fields, 4, last))
call('XACK', stream, group, id)
return dead_id
""")

#: -> the fields of `GroupCounts`, or nil if the group is gone
COUNT = _script("""
local about = call('EXISTS', stream) == 1 and about_group()
if not about then return false end
local lag = about.lag and math.min(about.lag, call('XLEN', stream)) or -1
local unread = lag
if lag < 0 then
  unread = #call('XRANGE', stream, '(' .. about['last-delivered-id'], '+', 'COUNT', 1)
end
local set_aside, names = 0, {}
for i, line in ipairs(select(2, holders())) do
  set_aside, names[i] = set_aside + line.pending, line.name
end
return {lag, unread, about.pending, tonumber(redis.pcall('XLEN', dead)) or 0, set_aside, names}
""")

#: idle ms, a name -> forgets that consumer and the long idle ones, if they hold nothing
TIDY = _script("""
for _, flat in ipairs(call('XINFO', 'CONSUMERS', stream, group)) do
  local one = named(flat)
  if one.pending == 0 and (one.name == ARGV[4] or one.idle > tonumber(ARGV[3])) then
    call('XGROUP', 'DELCONSUMER', stream, group, one.name)
  end
end
""")

#: the newest id to look at, count, a task or '', a part of a label
#: -> {dead id, our fields}..., newest first: those that match, and the last that it looked at
LIST_DEAD = _script("""
local found, place, left = {}, 1, tonumber(ARGV[4])
for id, fields in dead_entries(ARGV[3], '-') do
  found[place], left = {id, {unpack(fields, 1, OURS)}}, left - 1
  if (ARGV[5] == '' or ARGV[5] == fields[4]) and (fields[6] or ''):find(ARGV[6], 1, true) then
    place = place + 1
  end
  if left == 0 then break end
end
return found
""")

#: dead ids -> {dead id, our fields}... for those that exist, and how many it looked at
GET_DEAD = _script("""
local found = {}
for i = 3, #ARGV do
  local fields = fields_of(dead, ARGV[i])
  if fields then found[#found + 1] = {ARGV[i], {unpack(fields, 1, OURS)}} end
  if budget <= 0 then return {found, i - 2} end
end
return {found, #ARGV - 2}
""")

#: the replay mark, dead ids -> how many were replayed, and how many it looked at.
#: Adding an entry anew shows it to every group, so that is only for one that was trimmed.
REPLAY = _script("""
local function same(original, kept)
  for i, value in ipairs(kept) do
    if original[i] ~= value then return false end
  end
  return true
end

local function revive(fields)
  local id, kept = fields[2], {unpack(fields, OURS + 1)}
  local original = fields_of(stream, id)
  if original and same(original, kept) then
    if not owner_of(id) then offer(id, 0) end
  elseif #kept == 0 then
    return false
  else
    call('XADD', stream, '*', ARGV[3], id .. ' ' .. group,
         unpack(kept, kept[1] == ARGV[3] and 3 or 1))
  end
  return true
end

local count = 0
for i = 4, #ARGV do
  local fields = fields_of(dead, ARGV[i])
  if fields and fields[1] == 'glasspool:id' and revive(fields) then
    count = count + call('XDEL', dead, ARGV[i])
  end
  if budget <= 0 then return {count, i - 3} end
end
return {count, #ARGV - 3}
""")
