-- Ask the worker for previews for a while: {job, whether they are current, each image's place, each one's preview}.

local WANTED_SECONDS = 2

local job = load_owned()
if not job then return nil end
if not job.expires then set(job, {preview_until = now + WANTED_SECONDS}) end
local current = job.status ~= 'started' or job.done == 0 or (job.previewed or 0) > now - 1
local places, previews = {}, {}
for index = 0, #job.ready - 1 do
  places[index + 1] = call('HGET', key.files(job.id), index)
  previews[index + 1] = call('HGET', key.previews(job.id), index)
end
return {view(job), current and 1 or 0, places, previews}
