-- Why a job failed, where RQ's tools look for it: in a stream of results, as base64 of zlib data.

-- RFC 1950, with one block that is not compressed.
local function as_zlib(text)
  local low, high = 1, 0
  for i = 1, #text do
    low = (low + text:byte(i)) % 65521
    high = (high + low) % 65521
  end
  return '\120\1\1' .. struct.pack('<HH', #text, 65535 - #text) .. text .. struct.pack('>HH', high, low)
end

local function as_base64(bytes)
  local DIGITS = 'ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/'
  return (bytes:gsub('..?.?', function(group)
    local bits, digits = struct.unpack('>I3', group .. '\0\0'), ''
    for i = 0, #group do
      local digit = math.floor(bits / 64 ^ (3 - i)) % 64
      digits = digits .. DIGITS:sub(digit + 1, digit + 1)
    end
    return digits .. ('='):rep(3 - #group)
  end))
end

local function record_failure(job)
  local FAILED, LONGEST = 2, 65535
  call('XADD', key.results(job.id), '*', 'type', FAILED, 'exc_string', as_base64(as_zlib(job.error:sub(1, LONGEST))))
  call('EXPIRE', key.results(job.id), job.result_ttl)
end
