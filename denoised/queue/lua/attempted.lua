-- Note how an attempt to deliver a webhook went: on its job, if that is still kept, and for its receiver.

local SLOW_SECONDS = 600

local job = read_job(args.id)
if job and job.webhook_id == args.delivery_id then
  call('HINCRBY', key.job(job.id), 'webhook_attempts', 1)
  if job.webhook_status ~= 'delivered' then set(job, {webhook_status = args.status, webhook_error = args.error or ''}) end
end
count('webhooks:' .. args.status)
if args.was_slow then
  if call('SCARD', key.slow_paths(args.receiver)) < args.most_paths then call('SADD', key.slow_paths(args.receiver), args.path) end
  call('EXPIRE', key.slow_paths(args.receiver), SLOW_SECONDS)
end
