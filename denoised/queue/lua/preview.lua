-- Ask the worker for previews for a while: {job, whether they are current, PNG or false for each image}.

local WANTED_SECONDS = 2

local job = load_owned()
if not job then return nil end
if not job.expires then call('HSET', key.job(job.id), 'preview_until', now + WANTED_SECONDS) end
local current = job.status ~= 'started' or job.done == 0 or (tonumber(job.previewed) or 0) > now - 1
local reply = {view(job), current and 1 or 0}
for index = 0, #job.ready - 1 do
  reply[#reply + 1] = call('HGET', key.images(job.id), index) or call('HGET', key.scratch(job.id), 'preview:' .. index)
end
return reply
