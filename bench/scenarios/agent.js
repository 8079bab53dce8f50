const { service } = require('xds-mesh/testing');
const { OURS, PLAIN, Rig, meansInTurn, range } = require('../support/rig');

const WIDTH = 10;
const ORDER = JSON.stringify({ note: 'x'.repeat(1000) });

exports.agent = ({ contenders, size }) =>
  Rig.run(async rig => {
    const [address] = await rig.start('http-backend.js').open(1);
    await rig.plane.push(service('orders', [address]));
    const env = await rig.env();
    // Two processes that run the same code can differ by a tenth, so each side has several.
    const clients = range(size(3, 1), () => contenders(OURS, PLAIN))
      .flat()
      .map(contender => {
        const args = contender === PLAIN ? [address] : [];
        return { contender, client: rig.start('agent-client.js', { args, env }) };
      });
    const measure = async (metric, turns, batch) => {
      const runs = clients.map(({ contender, client }) => ({
        contender,
        batch: () => batch(client),
      }));
      const means = await meansInTurn(runs, size(turns, 1));
      return means.map(([contender, mean]) => [metric, contender, mean]);
    };
    const count = size(1000, 10);
    return [
      ...(await measure('agentGet', 15, client => client.batch(count, WIDTH, address))),
      ...(await measure('agentPost', 8, client => client.batch(count, WIDTH, address, ORDER))),
      ...(await measure('agentBulk', 5, client => client.echo(size(2 ** 26, 2 ** 18)))),
    ];
  });
