// A preload that answers SIGUSR2 by writing the bytes of live heap to the file HEAP_REPORT.
const fs = require('node:fs');

process.on('SIGUSR2', () => {
  // On the command line, this flag would change how fast Node starts.
  require('node:v8').setFlagsFromString('--expose-gc');
  require('node:vm').runInNewContext('gc')();
  fs.writeFileSync(process.env.HEAP_REPORT, String(process.memoryUsage().heapUsed));
});
