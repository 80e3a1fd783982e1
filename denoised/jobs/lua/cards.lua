-- {card, live workers, their precisions, first seen, last seen} for each version.

local reply = {}
for version, card in pairs(as_table(call('HGETALL', key.cards))) do
  local size, _, crew = live_crew(version)
  local precisions = {}
  for name in pairs(crew) do
    precisions[#precisions + 1] = call('HGET', key.worker(name), 'precision:' .. version) or nil
  end
  reply[#reply + 1] = {
    card, size, precisions, call('ZSCORE', key.first_seen, version), call('ZSCORE', key.last_seen, version),
  }
end
return reply
