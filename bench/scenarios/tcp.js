const { tcpService } = require('../../test/support/tcp');
const { OURS, PLAIN, Rig, meansInTurn, range } = require('../support/rig');

exports.tcp = ({ contenders, size }) =>
  Rig.run(async rig => {
    const port = await rig.start('tcp-backend.js').open();
    await rig.plane.push(tcpService('db', [`127.0.0.1:${port}`]));
    const env = await rig.env();
    const start = () => rig.start('tcp-client.js', { env });
    // Two processes that run the same code can differ by a tenth, so each side has several.
    const pairs = range(size(3, 1), () => ({ [OURS]: start(), [PLAIN]: start() }));
    const measure = async (metric, turns, method, args, owner = undefined) => {
      const runs = pairs.flatMap(pair =>
        contenders(OURS, PLAIN).map(contender => ({
          contender,
          batch: () => pair[owner ?? contender][method](contender === PLAIN && port, ...args),
        })),
      );
      return (await meansInTurn(runs, size(turns, 1))).map(sample => [metric, ...sample]);
    };
    return [
      ...(await measure('tcpMessage', 15, 'messages', [size(3000, 10)])),
      ...(await measure('tcpOpen', 8, 'connections', [size(200, 2)])),
      // What bulk costs depends on how V8 collects read buffers, and that on the rest of the heap.
      // An echo is long enough to span several collections.
      ...(await measure('tcpBulk', 4, 'echo', [size(250e6, 1e6)], OURS)),
    ];
  });
