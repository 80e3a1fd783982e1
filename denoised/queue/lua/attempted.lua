-- Note how an attempt to deliver a webhook went: on its job, if that is still kept, and for its receiver.

local job = read_job(args.id)
if job and job.webhook_id == args.delivery_id then
  call('HINCRBY', key.job(job.id), 'webhook_attempts', 1)
  if job.webhook_status ~= 'delivered' then set(job, {webhook_status = args.status, webhook_error = args.error or ''}) end
end
if args.status == 'delivered' then release_delivery(args.delivery_id) end
count('webhooks:' .. args.status)
note_duration(args.receiver, args.path, args.seconds)
