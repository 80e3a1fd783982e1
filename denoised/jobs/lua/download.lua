-- {job, PNG or false for each image}: image `index`, or all of them if the job has ended.

local job = load_owned()
if not job then return nil end
local first, last = args.index or 0, args.index or (job.expires and #job.ready - 1 or -1)
local reply, fetched = {view(job)}, job.fetched
for index = first, last do
  reply[#reply + 1] = call('HGET', key.images(job.id), index)
  if reply[#reply] then job.fetched = job.fetched:sub(1, index) .. '1' .. job.fetched:sub(index + 2) end
end
if job.fetched ~= fetched then
  call('HSET', key.job(job.id), 'fetched', job.fetched)
  offer_for_eviction(job)
end
return reply
