-- Note that image `index`, or every finished one, has been sent to the caller.

local job = load_job(args.id)
if not job then return end
local fetched = args.index and job.fetched:sub(1, args.index) .. '1' .. job.fetched:sub(args.index + 2) or job.ready
if fetched ~= job.fetched then
  job.fetched = fetched
  call('HSET', key.job(job.id), 'fetched', fetched)
  offer_for_eviction(job)
end
