// The three kinds of health probe: what each sends, and how it judges the answer.
import { status as Code } from '@grpc/grpc-js';
import { hostname as machineName } from 'node:os';
import { Reader, Writer } from 'protobufjs/minimal';
import type { Verdict } from '../../lb/services';
import { MAX_PROBE_BYTES } from '../../resources/cluster/health-checks';
import { matchesString } from '../../resources/matchers';
import type {
  GrpcProbe,
  HealthCheck,
  HttpProbe,
  StatusRange,
  TcpProbe,
} from '../../resources/model/health-checks';
import type { HeaderAddition, ValuePart } from '../../resources/model/http';
import type { Dialer } from '../../security/dialer';
import { ProbeClient, type ProbeResponse } from './client';

export interface Result extends Verdict {
  /** Whether it takes `unhealthy_threshold` such failures in a row, rather than one. */
  readonly tolerated?: boolean;
}

export interface Probe {
  /** Rejects if the endpoint cannot be reached or hangs up. `signal` ends it wherever it is. */
  run(signal: AbortSignal): Promise<Result>;
  /** Closes the connection, if one is kept. It may still be run again. */
  disconnect(): void;
}

export interface ProbeTarget {
  readonly cluster: string;
  readonly address: string;
  /** The endpoint's own name for its checks, which beats the check's. */
  readonly hostname: string | undefined;
  readonly dialer: Dialer;
  readonly alpn: readonly string[] | undefined;
}

const PASSED: Result = { health: 'HEALTHY' };
export const ASKED_TO_LEAVE: Result = {
  health: 'DRAINING',
  failure: 'it sent x-envoy-immediate-health-check-fail',
};

export function failed(failure: string, tolerated = false): Result {
  return { health: 'UNHEALTHY', failure, tolerated };
}

export function createProbe(probe: HealthCheck['probe'], target: ProbeTarget): Probe {
  if (probe.kind === 'http') return httpProbe(probe, target);
  return probe.kind === 'grpc' ? grpcProbe(probe, target) : tcpProbe(probe, target);
}

/** A body up to this size is read to its end, so that the connection can be used again. */
const DRAINED_BYTES = 64 * 1024;
const SERVICE_NAME = 'x-envoy-upstream-healthchecked-cluster';

function httpProbe(config: HttpProbe, target: ProbeTarget): Probe {
  const body = config.send?.value;
  const own = new Map(
    config.removeHeaders.includes('user-agent') ? [] : [['user-agent', USER_AGENT]],
  );
  if (body) own.set('content-length', String(body.length));
  const request = {
    method: config.method,
    host: hostOf(config.host, target),
    path: config.path.value,
    headers: addHeaders(own, config.addHeaders, target),
    body,
    limit: Math.max(config.receive.value.length > 0 ? config.searchedBytes : 0, DRAINED_BYTES),
  };
  const client = new ProbeClient(target, request, config);
  return {
    run: async signal => judgeHttp(config, await client.send(signal)),
    disconnect: () => client.disconnect(),
  };
}

function judgeHttp(config: HttpProbe, { status, headers, body }: ProbeResponse): Result {
  const isIn = (ranges: readonly StatusRange[]): boolean =>
    ranges.some(({ start, end }) => status >= start && status < end);
  const search = new PayloadSearch(config.receive.value);
  search.add(body.subarray(0, config.searchedBytes));
  if (!isIn(config.expected) || !search.isDone) {
    if ('x-envoy-immediate-health-check-fail' in headers) return ASKED_TO_LEAVE;
    return isIn(config.expected)
      ? failed(`the first ${config.searchedBytes} bytes of its body lack what \`receive\` expects`)
      : failed(`it answered with HTTP status ${status}`, search.isDone && isIn(config.retriable));
  }
  if (
    config.serviceName &&
    !matchesString(config.serviceName, String(headers[SERVICE_NAME] ?? ''))
  ) {
    return failed(`its ${SERVICE_NAME} does not match service_name_matcher`);
  }
  return 'x-envoy-degraded' in headers ? { health: 'DEGRADED' } : PASSED;
}

const SERVICE_TAG = (1 << 3) | 2;
const STATUS_TAG = 1 << 3;
const STATUSES = ['UNKNOWN', 'SERVING', 'NOT_SERVING', 'SERVICE_UNKNOWN'];
/** A gRPC message follows a flag for compression and its own length. */
const PREFIX_BYTES = 5;
const MAX_RESPONSE_BYTES = 16 * 1024;

/** Calls the Check method of grpc.health.v1.Health, whose two messages have one field each. */
function grpcProbe(config: GrpcProbe, target: ProbeTarget): Probe {
  const message = Writer.create().uint32(SERVICE_TAG).string(config.serviceName).finish();
  const body = Buffer.concat([Buffer.alloc(PREFIX_BYTES), message]);
  body.writeUInt32BE(message.length, 1);
  const added = addHeaders(new Map([['user-agent', USER_AGENT]]), config.addHeaders, target);
  const request = {
    method: 'POST',
    host: hostOf(config.host, target),
    path: '/grpc.health.v1.Health/Check',
    headers: { ...added, 'content-type': 'application/grpc', te: 'trailers' },
    body,
    limit: MAX_RESPONSE_BYTES,
  };
  const client = new ProbeClient(target, request, { version: 'http2', usesAlpn: false });
  return {
    run: async signal => judgeGrpc(await client.send(signal)),
    disconnect: () => client.disconnect(),
  };
}

function judgeGrpc({ status, headers, trailers, body }: ProbeResponse): Result {
  if (status !== 200) return failed(`it answered with HTTP status ${status}`);
  if (body.length === MAX_RESPONSE_BYTES)
    return failed(`its answer is over the limit of ${MAX_RESPONSE_BYTES} bytes`);
  const code = trailers['grpc-status'] ?? headers['grpc-status'];
  // This happens when the stream is reset halfway.
  if (code === undefined) return failed('its answer has no gRPC status', true);
  if (code !== '0')
    return failed(`it answered with gRPC status ${Code[Number(code)] ?? 'UNKNOWN'}`);
  const serving = servingStatusIn(body);
  if (!serving) return failed('its answer is not a HealthCheckResponse');
  return serving === 'SERVING' ? PASSED : failed(`it answered ${serving}`);
}

function servingStatusIn(body: Buffer): string | undefined {
  try {
    if (body[0] !== 0 || body.readUInt32BE(1) !== body.length - PREFIX_BYTES) return undefined;
    const reader = Reader.create(body.subarray(PREFIX_BYTES));
    let status = 0;
    while (reader.pos < reader.len) {
      const tag = reader.uint32();
      if (tag === STATUS_TAG) status = reader.int32();
      else reader.skipType(tag & 7);
    }
    return STATUSES[status] ?? 'UNKNOWN';
  } catch {
    return undefined;
  }
}

/** Connects afresh each time, so that an old answer is never taken for a new one. */
function tcpProbe({ send, receive }: TcpProbe, { dialer, alpn }: ProbeTarget): Probe {
  return {
    async run(signal) {
      const socket = await dialer.dial({ versions: [], alpn, signal });
      const search = new PayloadSearch(receive.value);
      try {
        signal.throwIfAborted();
        return await new Promise<Result>((resolve, reject) => {
          signal.addEventListener('abort', () => reject(signal.reason as Error));
          socket.on('error', error => reject(dialer.refusal?.(error) ?? error));
          socket.on('close', () => reject(new Error('it hung up without the expected answer')));
          let bytes = 0;
          socket.on('data', (chunk: Buffer) => {
            search.add(chunk);
            if (search.isDone) resolve(PASSED);
            if ((bytes += chunk.length) < MAX_PROBE_BYTES) return;
            resolve(
              failed(`the expected answer is not in the first ${MAX_PROBE_BYTES} bytes`, true),
            );
          });
          const sent = (error?: Error | null): void => {
            if (!error && search.isDone) resolve(PASSED);
          };
          if (send) socket.write(send.value, sent);
          else sent();
        });
      } finally {
        socket.destroy();
      }
    },
    disconnect: () => undefined,
  };
}

/** Servers know a health check by it. */
const USER_AGENT = 'Envoy/HC';
const AUTHORITY = /^[\w.~:[\]-]+$/;
const UNPRINTABLE = /[^ -~]/g;

/** The cluster's name is the last resort but one: servers refuse a name like `outbound|80||web`. */
function hostOf(configured: string | undefined, target: ProbeTarget): string {
  const { hostname, cluster, address } = target;
  return (
    hostname ?? configured ?? [cluster, address].find(name => AUTHORITY.test(name)) ?? 'localhost'
  );
}

function addHeaders(
  headers: Map<string, string>,
  additions: readonly HeaderAddition[],
  target: ProbeTarget,
): Record<string, string> {
  for (const { name, value: parts, action, keepEmpty } of additions) {
    const value = parts.map(part => fill(part, target)).join('');
    const old = headers.get(name);
    const isExcused = action === (old === undefined ? 'overwrite_if_present' : 'add_if_absent');
    if (isExcused || (!value && !keepEmpty)) continue;
    const joins = action === 'append' && old !== undefined;
    headers.set(name, joins ? `${old}${name === 'cookie' ? '; ' : ','}${value}` : value);
  }
  return Object.fromEntries(headers);
}

/** An operator about the caller or the route is empty, since a check has neither. */
function fill(part: ValuePart, target: ProbeTarget): string {
  if (typeof part === 'string') return part;
  switch (part.command) {
    case 'UPSTREAM_HOST':
    case 'UPSTREAM_REMOTE_ADDRESS':
      return target.address.replace(UNPRINTABLE, '_');
    case 'UPSTREAM_CLUSTER':
      return target.cluster.replace(UNPRINTABLE, '_');
    case 'HOSTNAME':
      return machineName().replace(UNPRINTABLE, '_');
    default:
      return '';
  }
}

/** Looks for blocks of bytes, in order but not necessarily together, in a stream of chunks. */
class PayloadSearch {
  private found = 0;
  /** What could still be the start of the next block. */
  private tail: Buffer = Buffer.alloc(0);

  constructor(private readonly blocks: readonly Uint8Array[]) {}

  get isDone(): boolean {
    return this.found === this.blocks.length;
  }

  add(chunk: Buffer): void {
    if (this.isDone) return;
    let rest = Buffer.concat([this.tail, chunk]);
    for (let block; (block = this.blocks[this.found]); this.found++) {
      const at = rest.indexOf(block);
      if (at < 0) {
        this.tail = rest.subarray(Math.max(rest.length - block.length + 1, 0));
        return;
      }
      rest = rest.subarray(at + block.length);
    }
  }
}
