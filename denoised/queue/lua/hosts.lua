-- The host of each live worker.

local hosts = {}
for _, worker in ipairs(call('SMEMBERS', key.all_workers)) do
  hosts[#hosts + 1] = call('HGET', worker, 'hostname') or nil
end
return hosts
