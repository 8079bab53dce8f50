// Tells a tap what becomes of a response. None of this runs unless the request is being tapped.
import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { ServerHttp2Stream } from 'node:http2';
import type { TapHeaders, TappedExchange, TapRequest } from '../tap/registry';
import type { Caller, PortPolicy } from './policy';
import type { InboundRequest } from './request';

type Header = readonly [name: string, value: string];

const CANCEL = 8;

export function tapRequestOf(
  { method, scheme, authority, path, raw, route }: InboundRequest,
  { peer, identity }: Caller,
  port: number,
  { labels }: PortPolicy,
): TapRequest {
  const source = {
    tls: peer.secure ? 'true' : 'no_identity',
    ...(identity && { client_id: identity }),
  };
  const server = Object.entries(labels).map(([key, value]): Header => [`srv_${key}`, value]);
  return {
    direction: 'inbound',
    source: { ip: peer.remoteAddress, port: peer.remotePort, labels: source },
    destination: { ip: peer.localAddress, port, labels: Object.fromEntries(server) },
    routeLabels: route?.labels ?? {},
    method,
    scheme,
    authority,
    path,
    headers: () =>
      raw.flatMap((name, i): Header[] =>
        i % 2 === 0 && !name.startsWith(':') ? [[name.toLowerCase(), raw[i + 1] ?? '']] : [],
      ),
  };
}

const listed =
  (headers: OutgoingHttpHeaders): TapHeaders =>
  () =>
    Object.entries(headers)
      .filter(([name]) => !name.startsWith(':'))
      .flatMap(([name, values]) => [values ?? []].flat().map((one): Header => [name, `${one}`]));

/** Calls `listener` with the arguments of each call of a method that returns. */
function after(target: object, method: string, listener: (...given: unknown[]) => void): void {
  const methods = target as Record<string, (...given: unknown[]) => unknown>;
  const original = methods[method];
  methods[method] = (...given) => {
    const result = original?.apply(target, given);
    listener(...given);
    return result;
  };
}

function countBytes(body: object, tap: TappedExchange): void {
  const count = (chunk: unknown, encoding: unknown): void => {
    if (chunk instanceof Uint8Array) tap.data(chunk.length);
    else if (typeof chunk === 'string') tap.data(Buffer.byteLength(chunk, encoding as 'utf8'));
  };
  after(body, 'write', count);
  after(body, 'end', count);
}

export function tapStream(stream: ServerHttp2Stream, tap: TappedExchange): void {
  after(stream, 'respond', () =>
    tap.response(Number(stream.sentHeaders[':status']), listed(stream.sentHeaders)),
  );
  countBytes(stream, tap);
  stream.once('close', () => {
    const { sentHeaders, sentTrailers, rstCode } = stream;
    const code = (sentTrailers ?? sentHeaders)?.['grpc-status'];
    tap.end({
      grpcStatus: code === undefined ? undefined : Number(code),
      resetCode: rstCode || (sentHeaders ? undefined : CANCEL),
      trailers: sentTrailers && listed(sentTrailers),
    });
  });
}

export function tapResponse(response: ServerResponse, tap: TappedExchange): void {
  after(response, 'writeHead', (...given) => {
    // Node does not keep the headers that are given here, unless others were set before.
    const extra = given.find(value => typeof value === 'object' && !Array.isArray(value)) ?? {};
    const named = Object.entries(extra).map(([name, value]) => [name.toLowerCase(), `${value}`]);
    const headers = { ...(Object.fromEntries(named) as object), ...response.getHeaders() };
    tap.response(response.statusCode, listed(headers));
  });
  countBytes(response, tap);
  response.once('close', () => tap.end(response.writableFinished ? {} : { resetCode: CANCEL }));
}
