-- For each version: {its last card, live workers, {start time, card} of each, first seen, last seen}.

local reply = {}
for version, card in pairs(as_table(call('HGETALL', key.cards))) do
  local size, _, workers = live_workers(version)
  local offers = {}
  for name in pairs(workers) do
    local offer = call('HMGET', key.worker(name), 'birth', 'card:' .. version)
    if offer[1] and offer[2] then offers[#offers + 1] = offer end
  end
  reply[#reply + 1] = {
    card, size, offers, call('ZSCORE', key.first_seen, version) or 0, call('ZSCORE', key.last_seen, version) or 0,
  }
end
return reply
