-- {card, live workers, first seen, last seen} for each version.

local reply = {}
for version, card in pairs(as_table(call('HGETALL', key.cards))) do
  reply[#reply + 1] = {
    card, (live_crew(version)), call('ZSCORE', key.first_seen, version), call('ZSCORE', key.last_seen, version),
  }
end
return reply
