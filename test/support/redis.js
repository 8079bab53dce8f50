'use strict';

/** Answers a connection as much like Redis as it takes for a client to set a key and get it. */
function answerAsRedis(socket) {
  const values = new Map();
  const bulk = text => `$${text.length}\r\n${text}\r\n`;
  let lines = [];
  let rest = '';
  socket.on('error', () => {});
  socket.on('data', chunk => {
    lines = lines.concat((rest + chunk).split('\r\n'));
    rest = lines.pop();
    // A command is a count of words, and then a length and a text for each.
    for (let size; lines.length >= (size = 1 + 2 * lines[0]?.slice(1));) {
      const [name, key, value] = lines.splice(0, size).filter((_, i) => i > 0 && i % 2 === 0);
      const command = name.toLowerCase();
      if (command === 'set') values.set(key, value);
      if (command === 'get') socket.write(bulk(values.get(key)));
      else if (command === 'hello') socket.write("-ERR unknown command 'hello'\r\n");
      else socket.write(command === 'info' ? bulk('loading:0') : '+OK\r\n');
    }
  });
}

module.exports = { answerAsRedis };
