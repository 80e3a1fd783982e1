-- The hosts of live workers that write an earlier format.

local hosts = {}
for _, version in ipairs(call('HKEYS', key.cards)) do
  for name in pairs(select(3, live_workers(version))) do
    local details = call('HMGET', key.worker(name), 'hostname', 'format')
    if details[2] ~= JOB_FORMAT then hosts[#hosts + 1] = details[1] or name end
  end
end
return hosts
