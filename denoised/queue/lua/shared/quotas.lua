-- The totals are the sum of every job's charge. A charge is kept apart from its job, so that it can be taken back
-- after one of RQ's tools has deleted the job. A charge has:
--   work        the evaluations of an unfinished job; `unfinished` is those left, and `waiting` the same while it is queued
--   bytes       its share of the storage budget: what an ended job takes, or the most that an unfinished one can
--   reserved    the same, for an unfinished job only
--   memory      what it takes in Redis although its store is elsewhere. A webhook's delivery has this alone

local function total(name) return number(call('HGET', key.totals, name)) or 0 end

local function stored_charge(id)
  local is_json, charge = pcall(cjson.decode, call('HGET', key.charges, id))
  if is_json and type(charge) == 'table' and type(charge.owner) == 'string' and type(charge.origin) == 'string' then
    return charge
  end
end

local function charge_of(job)
  local charge = {owner = job.owner, origin = job.origin, replay = job.replay, bytes = job.bytes, memory = job.memory}
  if not job.expires then
    charge.bytes, charge.reserved, charge.work, charge.unfinished = job.reserved, job.reserved, work_of(job), work_left(job)
    charge.waiting = not job.execution and work_left(job) or nil
  end
  return charge
end

local function add_charge(sums, charge, sign)
  if not charge then return end
  local function add(name, amount)
    if amount then sums[name] = (sums[name] or 0) + sign * math.floor(amount) end
  end
  for _, name in ipairs({'work', 'bytes', 'reserved', 'memory'}) do
    add(name, number(charge[name]))
    add(name .. ':' .. charge.owner, number(charge[name]))
  end
  add('unfinished:' .. charge.origin, number(charge.unfinished))
  add('waiting:' .. charge.origin, number(charge.waiting))
end

local function apply(hash, sums)
  for name, amount in pairs(sums) do
    if amount ~= 0 and call('HINCRBY', hash, name, amount) == 0 then call('HDEL', hash, name) end
  end
end

local function set_charge(id, charge)
  local difference = {}
  add_charge(difference, stored_charge(id), -1)
  add_charge(difference, charge, 1)
  if not charge then call('HDEL', key.charges, id) end
  for _, amount in pairs(difference) do
    if amount ~= 0 then
      if charge then call('HSET', key.charges, id, cjson.encode(charge)) end
      apply(key.totals, difference)
      if id <= (call('HGET', key.audit, 'after') or '') then apply(key.recount, difference) end
      return
    end
  end
end

local function recharge(job) set_charge(job.id, charge_of(job)) end
