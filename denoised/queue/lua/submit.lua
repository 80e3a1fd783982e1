-- Admit a job, or say why not: {outcome, the job or a number of seconds to wait}.

local job = args.job
local earlier = load_job(job.id) or load_replay(job.replay)
if earlier then return earlier.digest == job.digest and {'accepted', view(earlier)} or {'mismatch'} end
if call('HEXISTS', key.cards, job.version) == 0 then return {'retired', 1} end

local function used(name) return tonumber(call('HGET', key.usage, name)) or 0 end
local function wait_for(work)
  local _, rate = live_workers(job.version)
  return rate > 0 and math.ceil(work / rate) or 10
end

job.bytes = job.bytes + JOB_OVERHEAD_BYTES
if job.total > math.min(args.max_queued_per_key, args.max_queued) then return {'too_long'} end
if job.bytes > args.max_stored_bytes then return {'too_large'} end

local key_excess = used('work:' .. job.owner) + job.total - args.max_queued_per_key
if key_excess > 0 then return {'key_full', wait_for(key_excess)} end
local excess = used('work') + job.total - args.max_queued
if excess > 0 then return {'queue_full', wait_for(excess)} end

local free = args.max_stored_bytes - used(UNEVICTABLE) - job.bytes
if free < 0 then return {'storage_full', 10} end
-- No key may hold more than it leaves free, so none can lock the others out.
if args.several_keys and used(UNEVICTABLE .. ':' .. job.owner) > free then return {'key_storage_full', 10} end
while used('bytes') + job.bytes > args.max_stored_bytes do remove(call('ZRANGE', key.fetched, 0, 0)[1]) end

job.ticket = call('HINCRBY', key.tally(job.origin), 'accepted', job.total + 1) - job.total - 1
job.created = now
local fields = {'data', ARGV[2]}
for name, value in pairs(job) do
  if name ~= 'id' then fields[#fields + 1], fields[#fields + 2] = name, value end
end
call('HSET', key.job(job.id), unpack(fields))
for i, name in ipairs(args.inputs) do call('HSET', key.scratch(job.id), name, ARGV[2 + i]) end
if job.replay then call('SET', key.replay(job.replay), job.id) end

call('HINCRBY', key.usage, 'bytes', job.bytes)
charge(job, UNEVICTABLE, job.bytes)
charge(job, 'work', job.total)
call('HINCRBY', key.tally(job.origin), 'unfinished', job.total)
call('ZADD', key.owned(job.owner), now, job.id)
call('ZADD', key.queues_of(job.version), 'NX', 0, job.origin)
call('SADD', key.all_queues, key.queue(job.origin))
enqueue(job, 'RPUSH')
return {'accepted', view(load_job(job.id))}
