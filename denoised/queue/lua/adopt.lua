-- Give some of an owner's jobs to another. Returns whether there may be more. A waiting job stays in its queue.

local ids = call('ZRANGE', key.owned(args.old_owner), 0, 199)
for _, id in ipairs(ids) do
  call('ZREM', key.owned(args.old_owner), id)
  local job = load_job(id)
  if job and job.owner == args.old_owner then
    if job.replay then
      call('DEL', key.replay(job.replay))
      set(job, {replay = args.owner .. ':' .. job.replay:match('[^:]*$')})
      call('SET', key.replay(job.replay), id, 'NX')
    end
    set(job, {owner = args.owner})
    register(job)
  end
end
return #ids
