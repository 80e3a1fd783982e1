local function numbers(hash)
  local fields = as_table(call('HGETALL', hash))
  for name, value in pairs(fields) do fields[name] = number(value) end
  return fields
end

local versions = {}
for _, version in ipairs(call('HKEYS', key.cards)) do
  local state = {workers = (live_workers(version)), queued = 0, running = 0}
  for _, queue in ipairs(call('ZRANGE', key.queues_of(version), 0, -1)) do
    state.queued = state.queued + call('LLEN', key.queue(queue))
    state.running = state.running + call('ZCARD', key.started(queue))
  end
  versions[version] = version:find('@') and state or nil
end
return cjson.encode({versions = versions, counters = numbers(key.counters), totals = numbers(key.totals)})
