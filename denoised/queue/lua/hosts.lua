-- The host of each live worker that draws. RQ's own workers have no `format`.

local hosts = {}
for _, worker in ipairs(call('SMEMBERS', key.all_workers)) do
  local details = call('HMGET', worker, 'hostname', 'format')
  hosts[#hosts + 1] = details[2] and details[1] or nil
end
return hosts
