-- Admit a job, or say why not: {'accepted', the job} or {reason, seconds to wait, the limit, amounts}.

local job, limits = args.job, args.limits
local earlier = load_job(job.id) or load_replay(job.replay)
if earlier then return earlier.digest == job.digest and {'accepted', view(earlier)} or {'mismatch'} end
if call('HEXISTS', key.cards, job.version) == 0 then return {'retired', 1} end

local function wait_for(work)
  local _, rate = live_workers(job.version)
  return rate > 0 and math.ceil(work / rate) or 10
end

local function work_refusal()
  local most = math.min(limits.own_work, limits.work)
  if work_of(job) > most then return {'too_long', false, most} end
  local own_excess = total('work:' .. job.owner) + work_of(job) - limits.own_work
  if own_excess > 0 then return {'own_queue_full', wait_for(own_excess), limits.own_work} end
  local excess = total('work') + work_of(job) - limits.work
  if excess > 0 then return {'queue_full', wait_for(excess)} end
end

-- Whether the owner holds more than it would leave free. None may, so that none can lock the others out.
local function takes_too_much(name, free)
  return limits.is_shared and not limits.own_bytes and total(name .. ':' .. job.owner) > free
end

local function storage_refusal()
  local most = math.min(limits.own_bytes or math.huge, limits.bytes or math.huge)
  if job.reserved > most then return {'too_large', false, most, 0, job.reserved} end
  local used, reserved = total('bytes'), total('reserved')
  local own_used, own_reserved = total('bytes:' .. job.owner), total('reserved:' .. job.owner)
  if limits.room and job.reserved > limits.room / 2 then return {'disk_full', 10} end
  -- By default, half of what would be free without us.
  local budget = limits.bytes or math.floor((limits.room + used - reserved) / 2)
  local free = budget - used - job.reserved
  if free < 0 then return {'storage_full', 10, budget, used - reserved, reserved} end
  if limits.room and reserved + job.reserved > limits.room then return {'disk_full', 10} end
  if own_used + job.reserved > (limits.own_bytes or math.huge) or takes_too_much('bytes', free) then
    return {'own_storage_full', 10, limits.own_bytes or free, own_used - own_reserved, own_reserved}
  end
  if job.memory == 0 and not job.webhook then return end
  local free_memory = limits.memory - total('memory') - job.memory
  if free_memory < 0 then return {'records_full', 10} end
  if takes_too_much('memory', free_memory) then return {'own_records_full', 10} end
end

job.reserved, job.memory = measure(job, args.inputs)
job.reserved = job.reserved + args.image_bytes
local refusal = work_refusal() or storage_refusal()
if refusal then return refusal end

local id = job.id
job.id, job.ticket, job.created = nil, next_ticket(job), now
set({id = id}, job)
change_files(id, args.inputs)
if job.replay then call('SET', key.replay(job.replay), id) end
job = read_job(id)
enqueue(job, 'RPUSH')
return {'accepted', view(job)}
