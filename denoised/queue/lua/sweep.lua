-- Housekeeping that every API and worker runs at each heartbeat: expire results, recover jobs, retire models.

local MOST_PER_SWEEP, MOST_FILES_PER_SWEEP = 1000, 10000
local LOSSES_ALONE = FAIL_AFTER_LOSSES - ALONE_AFTER_LOSSES

local function expire(id)
  local job = load_job(id)
  if job and not has_expired(job) then
    call('ZREM', key.expiring, id)
    register(job)
  else
    remove(id, job)
  end
end

local files = 0
for _, id in ipairs(call('ZRANGEBYSCORE', key.expiring, '-inf', now, 'LIMIT', 0, MOST_PER_SWEEP)) do
  files = files + call('HLEN', key.files(id))
  isolated(expire, id)
  if files > MOST_FILES_PER_SWEEP then break end
end

-- If nobody reached Redis for a while, lapsed leases say nothing about their workers.
local reachable_since = call('EXISTS', key.pulse) == 1 and number(call('GET', key.reachable_since))
if not reachable_since or reachable_since > now then
  reachable_since = now
  call('SET', key.reachable_since, now)
end
call('SET', key.pulse, 1, 'PX', math.ceil(LEASE_MS / 2))
local settled = now - reachable_since > LEASE_MS / 1000
local recovered = {}

local function recover(queue, execution)
  local job = load_job(execution:match('^[^:]*'))
  if not job or not job.execution or job.id .. ':' .. job.execution ~= execution or job.origin ~= queue then
    return call('ZREM', key.started(queue), execution)
  end
  -- A living worker without the lease merely never heard that its claim went through.
  local died = call('PTTL', key.worker(job.worker_name or '')) < LEASE_MS / 4
  if died then set(job, {losses = job.losses + 1}) end
  if died and job.losses >= FAIL_AFTER_LOSSES then
    end_job(job, 'failed', string.format('its worker died %d times while running it alone', LOSSES_ALONE))
  else
    hand_back(job, died)
  end
  count('recoveries')
  recovered[#recovered + 1] = job.id
end

local function reap(queue)
  for _, execution in ipairs(call('ZRANGE', key.started(queue), 0, -1)) do
    if call('PTTL', key.lease(execution)) < 0 then isolated(recover, queue, execution) end
  end
end

local function forget_dead_workers(version, queues)
  for _, name in ipairs(call('HKEYS', key.rates(version))) do
    if call('EXISTS', key.worker(name)) == 0 then
      call('HDEL', key.rates(version), name)
      call('SREM', key.all_workers, key.worker(name))
      for _, queue in ipairs(queues) do call('SREM', key.workers_of(queue), key.worker(name)) end
    end
  end
end

local function model_of(version) return version:match('^(.*)@') end

local function why_retired(version)
  if live_workers(version) > 0 then return nil end
  local last_seen = number(call('ZSCORE', key.last_seen, version)) or 0
  local unserved_since = math.max(last_seen, reachable_since)  -- Downtime is excused.
  for _, other in ipairs(call('ZRANGEBYSCORE', key.first_seen, 0, now - args.replaced_model_seconds)) do
    if model_of(other) == model_of(version) and live_workers(other) > 0
        and now - unserved_since > args.replaced_model_seconds then
      return 'its model was replaced by ' .. other .. ', and no worker serves ' .. version .. ' any more'
    end
  end
  if now - unserved_since > args.abandoned_model_seconds then
    return 'no worker has served ' .. version .. ' for a day'
  end
end

local function fail_waiting(id, queue, reason)
  local job = load_job(id)
  dequeue(id, queue)
  if job and job.origin == queue then end_job(job, 'failed', reason) end
end

local function retire(version, queues, reason)
  local budget = MOST_PER_SWEEP
  for _, queue in ipairs(queues) do
    for _, id in ipairs(call('ZRANGE', key.line(queue), 0, budget - 1)) do
      isolated(fail_waiting, id, queue, reason)
      budget = budget - 1
    end
    if budget == 0 or call('EXISTS', key.started(queue)) == 1 then return end
  end
  call('DEL', key.queues_of(version), key.offered(version), key.tokenizers(version))
  call('HDEL', key.cards, version)
  call('ZREM', key.first_seen, version)
  call('ZREM', key.last_seen, version)
end

local function sweep(version)
  local queues = call('ZRANGE', key.queues_of(version), 0, -1)
  for _, queue in ipairs(queues) do reap(queue) end
  forget_dead_workers(version, queues)
  local reason = why_retired(version)
  if reason then retire(version, queues, reason) end
end

for _, version in ipairs(call('HKEYS', key.cards)) do call('ZADD', key.last_seen, 'NX', now, version) end
for _, version in ipairs(settled and call('ZRANGE', key.last_seen, 0, -1) or {}) do isolated(sweep, version) end

return recovered
