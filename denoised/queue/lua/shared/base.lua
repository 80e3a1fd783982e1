-- What every script needs. Arguments arrive as one JSON object, then any files.

local args = cjson.decode(ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6  -- Redis's clock is the only one that all hosts share.

-- A key or a counter of the wrong type is dropped, so that it stops nothing. The audit rebuilds what it can.
local function call(command, name, ...)
  local reply = redis.pcall(command, name, ...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  if reply.err:find('WRONGTYPE') then
    redis.call('DEL', name)
  elseif reply.err:find('hash value is not') or reply.err:find('overflow') then
    redis.call('HDEL', name, (...))
  end
  return redis.call(command, name, ...)
end

-- nil for anything that cannot be one of our counts or times.
local function number(text)
  local value = tonumber(text)
  return value and value >= 0 and value < 1e14 and value or nil
end

local function as_table(flat)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

local function count(name, by) call('HINCRBYFLOAT', key.counters, name, by or 1) end

-- For work on one job among many: an error in it is logged, and the others go on.
local function isolated(action, ...)
  local succeeded, result = pcall(action, ...)
  if succeeded then return result end
  redis.log(redis.LOG_WARNING, 'denoised: ' .. tostring(type(result) == 'table' and result.err or result))
  count('script_errors')
end
