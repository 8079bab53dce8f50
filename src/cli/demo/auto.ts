// The demo's first act: app.mjs, which imports nothing of ours, runs under `xds-mesh/auto`.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { Agent } from 'undici';
import type { Variant } from '../../testing/protocol';
import { createAuthority, type Identity, spiffeId } from './authority';
import { after, type Demo, show, until } from './stage';
import { inbound, outbound, upstream } from './sidecar-config';
import {
  type Caller,
  grpcCaller,
  httpCaller,
  startGrpcBackend,
  startHttpBackend,
  startTcpBackend,
  Traffic,
} from './traffic';

const APP = 'app.mjs';
const ARGS = ['-r', 'xds-mesh/auto', APP];
const VERSIONS = ['v1', 'v2'];
/** Each of the application's pages calls out with one client. */
const PAGES = {
  fetch: 'fetch',
  'http.request': 'request',
  'grpc-js': 'grpc',
  'net.connect': 'tcp',
};
const SERVICES = {
  cart: (version: string, identity: Identity) => startHttpBackend(version, { identity }),
  orders: startGrpcBackend,
  stock: startTcpBackend,
};
const ROW_MS = 400;
const MIN_CALLS = 5;

interface App {
  readonly httpAddress: string;
  readonly grpcAddress: string;
  /** The lines that it has written to stderr. */
  readonly log: readonly string[];
  close(): Promise<unknown>;
}

export async function unchangedApp(demo: Demo, apiType: Variant): Promise<void> {
  const { controlPlane, screen, keep } = demo;
  screen.heading('1. No code change: this application imports nothing of xds-mesh');
  if (!/[\\/]cli[\\/]demo[\\/]auto\.js$/.test(__filename)) {
    return screen.note('It is left out, since a bundle has no xds-mesh/auto for Node to preload.');
  }
  screen.code(`${readFileSync(join(__dirname, APP), 'utf8')}\n$ node ${ARGS.join(' ')}`);

  const issue = await createAuthority();
  for (const [service, start] of Object.entries(SERVICES)) {
    const identity = await issue(service);
    for (const version of VERSIONS) {
      await controlPlane.push(upstream(service, version, keep(await start(version, identity))));
    }
  }
  await controlPlane.push(inbound('web'), outbound('v1'));
  const app = await startApp(demo, apiType, await issue('app'));
  const web = await issue('web');
  await wayIn(demo, app, web, await issue('ads'));
  await wayOut(demo, app, web);
  await app.close();
}

async function startApp(demo: Demo, apiType: Variant, identity: Identity): Promise<App> {
  const { controlPlane, screen, keep, signal } = demo;
  const bootstrap = controlPlane.envoyBootstrap({ apiType, node: { id: 'app', cluster: 'app' } });
  const child = spawn(process.execPath, ARGS, {
    cwd: __dirname,
    // It inherits nothing, so the user's own mesh and proxies play no part.
    env: {
      GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(bootstrap),
      NODE_OPTIONS: '-r ./offline.js',
      DEMO_CERT: identity.cert,
      DEMO_KEY: identity.key,
      DEMO_CA: identity.ca,
    },
  });
  const log: string[] = [];
  createInterface(child.stderr).on('line', line => log.push(line));
  const ended = once(child, 'close').catch((error: unknown) => log.push(String(error)));
  const { close } = keep({ close: () => (child.kill(), ended) });

  const printed = once(createInterface(child.stdout), 'line', { signal }) as Promise<[string]>;
  const [line] = await Promise.race([printed, ended.then(() => [])]);
  if (!line) throw new Error(`the application did not start: ${log.join(' ')}`);
  screen.code(line, { isContinued: true });
  const [httpPort, grpcPort] = line.match(/\d+/g) ?? [];
  return { httpAddress: `127.0.0.1:${httpPort}`, grpcAddress: `127.0.0.1:${grpcPort}`, log, close };
}

/** With no identity, it speaks plaintext. */
function pageCaller(app: App, page: string, identity?: Identity): Caller {
  const agent = new Agent({ connect: { ...identity, servername: 'app' } });
  const url = `${identity ? 'https' : 'http'}://${app.httpAddress}/${page}`;
  return { ...httpCaller(url, agent), close: () => void agent.destroy() };
}

async function wayIn(demo: Demo, app: App, web: Identity, ads: Identity): Promise<void> {
  const { screen } = demo;
  screen.step(`In: both ports now require mutual TLS, and let in only ${spiffeId('web')}`);
  const rpcCaller = (identity: Identity): Caller =>
    grpcCaller(app.grpcAddress, { identity, serverName: 'app' });
  for (const [label, caller, expected] of [
    ['web, HTTP', pageCaller(app, '', web), 'served'],
    ['web, gRPC', rpcCaller(web), 'served'],
    ['ads, HTTP', named(pageCaller(app, '', ads), /^status 403/, 'denied'), 'denied'],
    ['ads, gRPC', named(rpcCaller(ads), /PERMISSION_DENIED/, 'denied'), 'denied'],
    ['plaintext', named(pageCaller(app, ''), /other side closed|ECONNRESET/, 'closed'), 'closed'],
  ] as const) {
    const traffic = demo.keep(new Traffic(caller, 1));
    await showRow(demo, label, [expected], traffic, expected);
    await traffic.close();
  }
  const why = app.log.find(line => line.includes(spiffeId('ads')));
  if (why) screen.note(`Its log says why: ${why}`);
}

/** Counts the failure that is meant as an answer, so that any other still shows as a failure. */
function named(caller: Caller, meant: RegExp, name: string): Caller {
  const call = async (): Promise<string | Error> => {
    const outcome = await caller.call();
    return outcome instanceof Error && meant.test(outcome.message) ? name : outcome;
  };
  return { ...caller, call };
}

async function wayOut(demo: Demo, app: App, web: Identity): Promise<void> {
  const { controlPlane, screen, keep } = demo;
  const clients = Object.entries(PAGES).map(
    ([label, page]) => [label, keep(new Traffic(pageCaller(app, page, web), 1))] as const,
  );
  screen.step('Out: no DNS knows cart, orders or stock. Each is reached over mutual TLS');
  for (const [label, traffic] of clients) await showRow(demo, label, VERSIONS, traffic, 'v1');

  screen.step('The control plane moves all three to v2, while the application runs');
  await controlPlane.push(outbound('v2'));
  // An ACK does not wait for the new clusters to be in use.
  await until(demo, () =>
    clients.every(([, { total }]) => total.answers.has('v2') || total.failed),
  );
  for (const [label, traffic] of clients) await showRow(demo, label, VERSIONS, traffic, 'v2');

  await Promise.all(clients.map(([, traffic]) => traffic.close()));
  for (const [label, { total }] of clients) {
    if (total.firstFailure) throw new Error(`${label} failed: ${total.firstFailure.message}`);
  }
}

/** Rejects unless every call on the row has the `expected` answer. */
async function showRow(
  demo: Demo,
  label: string,
  columns: readonly string[],
  traffic: Traffic,
  expected: string,
): Promise<void> {
  const shown = after(ROW_MS);
  const tally = await show(demo, label, columns, traffic, it => shown() && it.calls >= MIN_CALLS);
  const { firstFailure } = traffic.total;
  if (firstFailure) throw new Error(`${label} failed: ${firstFailure.message}`);
  const other = [...tally.answers.keys()].find(answer => answer !== expected);
  if (other !== undefined) throw new Error(`${label} gave "${other}" in place of "${expected}"`);
}
