'use strict';

// ioredis and pg talk to real Redis and PostgreSQL servers through the mesh.

const { once } = require('node:events');
const net = require('node:net');
const { text } = require('node:stream/consumers');
const Redis = require('ioredis');
const pg = require('pg');
const t = require('tap');
const { connect } = require('xds-mesh');
const { endpoints } = require('xds-mesh/testing');
const { blocksIn } = require('../docs/manual');
const { until } = require('../support/caller');
const { edsCluster } = require('../support/clusters');
const outbound = require('../support/outbound');
const { launch } = require('../support/pod');
const support = require('../support/tcp');
const { startPostgres, startRedis } = require('./support/databases');

const { ca, mutualTls, serverTls, startTcpBackend, startTcpMesh, tcpService } = support;

t.setTimeout(180_000);

function openRedis(t, client, options) {
  class MeshConnector extends Redis.AbstractConnector {
    async connect() {
      return (this.stream = connect('redis', { client }));
    }
  }
  const redis = new Redis({ Connector: MeshConnector, retryStrategy: () => 10, ...options });
  t.teardown(() => redis.disconnect());
  return redis;
}

const pgOptions = client => ({ user: 'postgres', stream: () => connect('postgres', { client }) });

/** It stands for a server's sidecar, since PostgreSQL does not begin with TLS. */
function startSidecar(t, { port }) {
  const relay = socket => {
    const server = net.connect(port, '127.0.0.1').on('error', () => socket.destroy());
    socket
      .on('close', () => server.destroy())
      .pipe(server)
      .pipe(socket);
  };
  return startTcpBackend(t, relay, serverTls());
}

t.test('Redis', async t => {
  const [blue, green] = await Promise.all([startRedis(t, serverTls()), startRedis(t)]);

  for (const kind of ['plaintext', 'mutual TLS']) {
    t.test(`commands, pipelines, large values and subscriptions work over ${kind}`, async t => {
      const { push, xds } = await startTcpMesh(t);
      const [backend, cluster] = kind === 'plaintext' ? [blue, {}] : [blue.tls, mutualTls()];
      await push(tcpService('redis', [backend.address], { cluster }));
      const [redis, subscriber] = [openRedis(t, xds), openRedis(t, xds)];

      const large = 'é'.repeat(4_000_000);
      await redis.set('large', large);
      t.ok((await redis.get('large')) === large);
      const counts = await redis.pipeline(Array(5000).fill(['incr', kind])).exec();
      t.same(counts.at(-1), [null, 5000]);
      await subscriber.subscribe('news');
      const [heard] = await Promise.all([once(subscriber, 'message'), redis.publish('news', 'hi')]);
      t.same(heard, ['news', 'hi']);
      t.equal(await redis.quit(), 'OK');
    });
  }

  t.test('ioredis hears why the mesh has no endpoint, and reconnects to a new one', async t => {
    const { push, xds } = await startTcpMesh(t);
    await push(tcpService('redis', []));
    const redis = openRedis(t, xds, { maxRetriesPerRequest: null }).on('error', () => {});
    const [error] = await once(redis, 'error');
    t.match(error, { code: 'ECONNREFUSED', cause: { code: 'NO_ENDPOINTS' } });
    const portOf = async () => Number((await redis.config('GET', 'port'))[1]);
    await push(endpoints('redis', [green.address]));
    t.equal(await portOf(), green.port);

    await push(endpoints('redis', [blue.address]));
    t.equal(await portOf(), green.port, 'its connection outlives the change');
    await green.stop();
    t.equal(await portOf(), blue.port);
  });
});

t.test('PostgreSQL', async t => {
  const postgres = await startPostgres(t, ca.issue({ dns: ['postgres'] }));
  const sidecar = await startSidecar(t, postgres);

  for (const kind of ['plaintext', 'mutual TLS']) {
    for (const ssl of [false, { ca: ca.cert }]) {
      t.test(`a pool works over ${kind}${ssl ? ", with pg's own TLS inside" : ''}`, async t => {
        const { push, xds } = await startTcpMesh(t);
        const [backend, cluster] = kind === 'plaintext' ? [postgres, {}] : [sidecar, mutualTls()];
        await push(tcpService('postgres', [backend.address], { cluster }));
        const pool = new pg.Pool({ ...pgOptions(xds), host: 'postgres', ssl, max: 3 });
        const ask = async (...query) => (await pool.query(...query)).rows;

        const answers = await Promise.all([1, 2, 3, 4].map(n => ask('SELECT $1::int AS n', [n])));
        t.same(answers.flat(), [{ n: 1 }, { n: 2 }, { n: 3 }, { n: 4 }]);
        t.equal((await ask('SELECT generate_series(1, 100000)')).length, 100_000);
        t.same(await ask('SELECT length($1) AS n', ['x'.repeat(5e6)]), [{ n: 5e6 }]);
        t.same(await ask('SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()'), [
          { ssl: Boolean(ssl) },
        ]);
        await pool.end();
        await until(() => sidecar.sockets.size === 0);
      });
    }
  }

  t.test('a Client that connects some time after it was made works', async t => {
    const { push, xds, open } = await startTcpMesh(t);
    await push(tcpService('postgres', [postgres.address]));
    const stream = open({ target: 'postgres' });
    const client = new pg.Client({ ...pgOptions(xds), stream: () => stream });
    await once(stream, 'connect');
    await client.connect();
    t.same((await client.query('SELECT 1 AS n')).rows, [{ n: 1 }]);
    await client.end();
  });

  t.test("pg rejects with the mesh's error as the cause", async t => {
    const { push, xds } = await startTcpMesh(t);
    await push(tcpService('postgres', []));
    await t.rejects(new pg.Pool(pgOptions(xds)).query('SELECT 1'), {
      code: 'ECONNREFUSED',
      cause: { code: 'NO_ENDPOINTS' },
    });
  });
});

t.test('programs', async t => {
  const [redis, postgres] = await Promise.all([
    startRedis(t, serverTls()),
    startPostgres(t, ca.issue({ dns: ['postgres'] })),
  ]);
  const run = async (t, args, env) => {
    const program = launch(t, [process.execPath, ...args], { env });
    const output = await text(program.child.stdout);
    t.same([await program.ended, program.stderr], [0, '']);
    return output.trim();
  };

  t.test("unchanged, both drivers use mutual TLS under auto and a sidecar's Listeners", async t => {
    const { push, controlPlane } = await startTcpMesh(t);
    // TCP cannot connect to a multicast address, so a socket that escapes sends nothing.
    const hosts = { redis: '233.252.0.1', postgres: '233.252.0.2' };
    await push(
      outbound.virtualOutbound('blackhole'),
      outbound.blackHole(),
      outbound.tcpListener(hosts.redis, 6379, 'redis'),
      outbound.tcpListener(hosts.postgres, 5432, 'postgres'),
      edsCluster('redis', [redis.tls.address], mutualTls()),
      edsCluster('postgres', [await startSidecar(t, postgres)], mutualTls()),
    );
    const output = await run(t, ['-r', 'xds-mesh/auto', require.resolve('./fixtures/databases')], {
      GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.envoyBootstrap()),
      TEST_HOSTS: JSON.stringify(hosts),
      POSTGRES_CA: ca.cert,
    });
    t.same(JSON.parse(output), [1, 2, { ssl: false }, { ssl: true }]);
  });

  t.test("the manual's examples print what they say, and exit", async t => {
    const { push, controlPlane } = await startTcpMesh(t);
    await push(
      tcpService('redis:6379', [redis.address]),
      tcpService('postgres:5432', [postgres.address]),
      tcpService('empty:9000', []),
    );
    const bootstrap = JSON.stringify(controlPlane.bootstrap());
    const env = { GRPC_XDS_BOOTSTRAP_CONFIG: bootstrap, PGUSER: 'postgres' };
    const blocks = blocksIn('js').filter(({ page }) => page === 'docs/tcp.md');
    t.equal(blocks.length, 4);
    for (const { text: code, where } of blocks) {
      const [, expected] = /console\.log\(.*\); \/\/ (.*)/.exec(code);
      t.equal(await run(t, ['--input-type=module', '-e', code], env), expected, where);
    }
  });
});
