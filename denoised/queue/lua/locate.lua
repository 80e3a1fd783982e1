-- {job, a place or false for each image}: image `index`, or all of them if the job has ended.

local job = load_owned()
if not job then return nil end
local reply = {view(job)}
for index = args.index or 0, args.index or (job.expires and #job.ready - 1 or -1) do
  reply[#reply + 1] = call('HGET', key.files(job.id), index)
end
return reply
