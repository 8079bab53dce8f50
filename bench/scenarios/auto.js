const { cluster } = require('xds-mesh/testing');
const { outbound } = require('../../test/support/pod');
const { OURS, PLAIN, Rig, meansInTurn, range } = require('../support/rig');

const WIDTH = 10;
const NO_DNS = ['-r', require.resolve('../../test/support/no-dns')];
const AUTO = ['-r', require.resolve('xds-mesh/auto')];

exports.auto = ({ contenders, size }) =>
  Rig.run(async rig => {
    const [address] = await rig.start('http-backend.js').open(1);
    await rig.plane.push(outbound({ cart: { address }, orders: { address } }));
    await rig.plane.push(cluster('cart'));
    const env = {
      ...(await rig.env()),
      GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(await rig.plane.envoyBootstrap()),
      TEST_HOSTS: JSON.stringify({ outside: '127.0.0.1' }),
    };
    // A loopback address would be let go without asking the mesh, so the backend has a name.
    const outside = address.replace('127.0.0.1', 'outside');

    async function measure(metric, count, ours, ...more) {
      // Two processes that run the same code can differ by a tenth, so each side has several.
      const runs = range(size(4, 1), () => contenders(OURS, PLAIN))
        .flat()
        .map(contender => {
          const [target, flags] = contender === OURS ? [ours, AUTO] : [outside, []];
          const options = { args: [target, ...more], env, execArgv: [...NO_DNS, ...flags] };
          const client = rig.start('agent-client.js', options);
          return { contender, client, batch: () => client.batch(size(count, 10), WIDTH, address) };
        });
      const means = await meansInTurn(runs, size(15, 1));
      await Promise.all(runs.map(({ client }) => client.stop()));
      return means.map(([contender, mean]) => [metric, contender, mean]);
    }
    return [
      ...(await measure('autoOutside', 1000, outside)),
      ...(await measure('autoOutsideConnect', 200, outside, 'close')),
      ...(await measure('autoMesh', 1000, 'cart:8080')),
    ];
  });
