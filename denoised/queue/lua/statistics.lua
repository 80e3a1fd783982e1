local versions = {}
for _, version in ipairs(call('HKEYS', key.cards)) do
  local state = {workers = (live_workers(version)), queued = 0, running = 0}
  for _, queue in ipairs(call('ZRANGE', key.queues_of(version), 0, -1)) do
    state.queued = state.queued + call('LLEN', key.queue(queue))
    state.running = state.running + call('ZCARD', key.started(queue))
  end
  versions[version] = state
end
return cjson.encode({
  versions = versions,
  counters = as_table(call('HGETALL', key.counters)),
  stored_bytes = call('HGET', key.usage, 'bytes') or 0,
  queued_evaluations = call('HGET', key.usage, 'work') or 0,
})
