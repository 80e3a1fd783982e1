-- Discard those of a store's objects that no job names, and that their writer can no longer commit.

local discarded = 0
for _, object in ipairs(args.objects) do
  local may_be_committed = call('HGET', key.job(object.job_id), 'execution') == object.writer
  if not may_be_committed and not all_places(object.job_id):find(object.name, 1, true) then
    discard_objects(args.store, {object.name})
    discarded = discarded + 1
  end
end
return discarded
