// What the agent asks of the application for the kubelet and for Prometheus. It calls from loopback,
// which no policy applies to, so it sends only the requests that the pod's variables spell out.
import { isIPv6, type Socket } from 'node:net';
import { connect } from 'node:tls';
import { formatAddress } from '../../resources/address';
import { type Dialer, plainDialer, withOwnTls } from '../../security/dialer';
import { ProbeClient, type ProbeResponse } from '../../upstream/health/client';
import type { ProbeTarget } from '../../upstream/health/probe';
import { systemClock } from '../../util/clock';
import { messageOf } from '../../util/errors';
import type { AppProbe, HttpGet } from './settings';

/** These are the agent's limits. */
const MAX_PROBE_BYTES = 10 * 1024;
const MAX_METRICS_BYTES = 10 * 1024 * 1024;
const SOURCE = { sourceAddresses: { 4: '127.0.0.1', 6: '::1' } };

export interface Answer {
  readonly status: number;
  readonly body: string | Buffer;
}

/** `userAgent` is the caller's, by which applications tell the kubelet's requests from others. */
export async function probe(config: AppProbe, podIp: string, userAgent = ''): Promise<Answer> {
  const signal = AbortSignal.timeout(config.timeoutMs);
  const target = targetOf([podIp], config.port, config.kind === 'http' && config.isSecure);
  try {
    if (config.kind === 'tcp') {
      (await target.dialer.dial({ versions: [], signal })).destroy();
      return { status: 200, body: '' };
    }
    if (config.kind === 'grpc') return await probeGrpc(config.service, target, signal);
    const headers = { accept: '*/*', 'user-agent': userAgent, ...config.headers };
    const { status, body } = await get(target, { ...config, headers }, MAX_PROBE_BYTES, signal);
    // The kubelet would follow a redirect to this port, and takes one that it cannot follow for success.
    return status >= 300 && status < 400 ? { status: 200, body: '' } : { status, body };
  } catch (error) {
    const why = signal.aborted ? `no answer in ${config.timeoutMs / 1000} s` : messageOf(error);
    return { status: 500, body: `The probe of port ${config.port} failed: ${why}\n` };
  }
}

async function probeGrpc(
  serviceName: string,
  target: ProbeTarget,
  signal: AbortSignal,
): Promise<Answer> {
  const { createProbe } =
    require('../../upstream/health/probe') as typeof import('../../upstream/health/probe');
  const check = createProbe(
    { kind: 'grpc', host: target.address, serviceName, addHeaders: [] },
    target,
  );
  const { failure } = await check.run(signal).finally(() => check.disconnect());
  if (failure) throw new Error(failure);
  return { status: 200, body: '' };
}

/** Gives the application's own page of metrics, ready to follow ours. Rejects if there is none. */
export async function scrape(request: HttpGet, podIp: string, timeoutMs: number): Promise<string> {
  const target = targetOf([isIPv6(podIp) ? '::1' : '127.0.0.1', podIp], request.port, false);
  const signal = AbortSignal.timeout(timeoutMs);
  const { status, body } = await get(target, request, MAX_METRICS_BYTES + 1, signal);
  if (status !== 200) throw new Error(`it answered with HTTP status ${status}`);
  if (body.length > MAX_METRICS_BYTES) throw new Error('its page is over 10 MiB');
  const text = body.toString().replace(/^\uFEFF|^# EOF\s*$/gm, '');
  return text.endsWith('\n') ? text : `${text}\n`;
}

async function get(
  target: ProbeTarget,
  { path, headers }: HttpGet,
  limit: number,
  signal: AbortSignal,
): Promise<ProbeResponse> {
  const request = { method: 'GET', host: headers.host ?? target.address, path, headers, limit };
  const protocol = { version: 'http1', usesAlpn: false } as const;
  const client = new ProbeClient(target, { ...request, body: undefined }, protocol);
  return client.send(signal).finally(() => client.disconnect());
}

function targetOf(hosts: readonly string[], port: number, isSecure: boolean): ProbeTarget {
  const addresses = hosts.map(host => formatAddress(host, port));
  const plain = plainDialer(addresses, systemClock, SOURCE);
  const dialer: Dialer = isSecure ? withOwnTls(plain, { key: '', secure }) : plain;
  return { cluster: '', address: addresses[0] ?? '', hostname: undefined, dialer, alpn: undefined };
}

/** Like the kubelet, it checks no certificate: the connection never leaves the pod. */
function secure(socket: Socket): Promise<Socket> {
  return new Promise((resolve, reject) => {
    const secured = connect({ socket, rejectUnauthorized: false }, () => resolve(secured));
    secured.on('error', reject).once('close', () => reject(new Error('the connection closed')));
  });
}
