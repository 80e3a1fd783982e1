-- From format 1, which kept a job's files in two hashes, and named a queue "version/owner".
-- With `id`, upgrade that job; without, the queues, which come last. Doing either twice changes nothing.

local function renamed(queue) return (queue:gsub('/([^/]*)$', ':%1')) end

local function upgrade_queue(old)
  local new = renamed(old)
  for _, name_of in ipairs({key.queue, key.tally}) do
    if call('EXISTS', name_of(old)) == 1 then call('RENAME', name_of(old), name_of(new)) end
  end
  call('DEL', key.line(old), key.by_size(old), key.started(old), key.workers_of(old))
  call('SREM', key.all_queues, key.queue(old))
end

local function move_files(id, hash, places)
  for _, name in ipairs(call('HKEYS', hash)) do
    if not name:find('^preview:') then
      local object = string.format('%s-%s-upgrade-%d-%s', args.deployment_id, id, now, redis.sha1hex(name):sub(1, 8))
      local contents = call('HGET', hash, name)
      call('SET', key.object(object), contents)
      call('HDEL', hash, name)
      places[name] = string.format('%s %s 0 %d', REDIS_STORE, object, #contents)
    end
  end
  call('DEL', hash)
end

local function upgrade_job(id)
  local old = as_table(call('HGETALL', key.job(id)))
  if old.format ~= '1' or not old.origin or not old.owner then return end
  local places = {}
  move_files(id, 'denoised:images:' .. id, places)
  move_files(id, 'denoised:scratch:' .. id, places)
  change_files(id, places)
  if ENDED[old.status] then
    call('ZREM', key[old.status](old.origin), id)
    set({id = id}, {outcome = old.status})
  elseif old.execution then  -- Its worker may be only frozen, and must commit nothing more.
    call('LPUSH', key.queue(old.origin), id)
  end
  call('HDEL', key.job(id), 'fetched', 'execution')
  set({id = id}, {
    format = JOB_FORMAT, origin = renamed(old.origin), store = REDIS_STORE, data = args.payload,
    reserved = old.bytes or 0, result_ttl = math.ceil(number(old.result_ttl) or 0),
  })
  local job = load_job(id)
  if job then register(job) end
end

if args.id then return upgrade_job(args.id) end
for _, version in ipairs(call('HKEYS', key.cards)) do
  local old_queues = 'denoised:queues:' .. version  -- Without it, an earlier worker that starts later claims nothing.
  for _, queue in ipairs(call('ZRANGE', old_queues, 0, -1)) do upgrade_queue(queue) end
  call('DEL', old_queues)
end
call('DEL', 'denoised:usage', 'denoised:fetched')
call('SET', args.format_key, JOB_FORMAT)
