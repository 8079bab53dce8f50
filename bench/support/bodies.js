const CHUNK = Buffer.alloc(64 * 1024);

/** A body of any size that takes no memory. */
function* zeros(bytes) {
  for (let left = bytes; left > 0; left -= CHUNK.length) yield CHUNK.subarray(0, left);
}

module.exports = { zeros };
