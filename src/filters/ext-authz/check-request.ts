// What an authorization service is told of a request or a connection.
import { isAscii, isUtf8 } from 'node:buffer';
import { randomBytes, X509Certificate } from 'node:crypto';
import { matchesString } from '../../resources/matchers';
import { NONE } from '../../resources/validation';
import { applyEdits } from '../../routing/header-edits';
import { CONNECTION_HEADERS, HeaderList } from '../../routing/http-headers';
import type { Peer } from '../../routing/request';
import type { Body, Stream, StreamRequest } from '../../routing/stream';
import { allNamesOf } from '../../security/peer-certificate';
import { isObject } from '../../util/collections';
import { envoy as decoders } from '../../wire/generated/ext-authz';
import { envoy, type google } from '../../wire/generated/ext-authz-requests';
import { toStruct } from '../../wire/requests';
import type { HttpServiceRequest } from '../services';
import type { CheckConfig, HttpConfig, HttpService, Names } from './settings';

type Attributes = envoy.service.auth.v3.AttributeContext.$Properties;
type WirePeer = envoy.service.auth.v3.AttributeContext.Peer.$Properties;
type Struct = google.protobuf.Struct.$Properties;

const PARTIAL_BODY = 'x-envoy-auth-partial-body';
/** Envoy has taken these off, or made pseudo-headers of them, before any filter runs. */
const NOT_SHOWN = new Set([
  ...CONNECTION_HEADERS,
  'host',
  'expect',
  'http2-settings',
  PARTIAL_BODY,
]);
const MAX_HTTP_ANSWER_BYTES = 256 * 1024;

export const isListed = (names: Names, name: string): boolean =>
  names.some(matcher => matchesString(matcher, name));

export function encodeConnectionCheck(config: CheckConfig, stream: Stream, peer: Peer): Uint8Array {
  return encode(attributesOf(config, stream, peer, '', peer.serverName));
}

export function encodeRequestCheck(
  config: HttpConfig,
  stream: Stream,
  peer: Peer,
  body: Body | undefined,
): Uint8Array {
  const { request, env, timings } = stream;
  const pseudo = pseudoHeadersOf(request);
  const { allowedHeaders: allowed, disallowedHeaders: disallowed, sendsRawHeaders } = config;
  const lines = [...Object.entries(pseudo), ...linesOf(request)].filter(
    ([name]) => (!allowed || isListed(allowed, name)) && !isListed(disallowed, name),
  );
  if (body) lines.push([PARTIAL_BODY, String(!body.isWhole)]);
  const asBytes = config.body?.packsAsBytes;
  const startedAt = Date.now() - Math.round(env.clock.now() - timings.startedAt);
  // Only a caller inside the mesh is believed about which service it is.
  const service = request.internal ? request.header('x-envoy-downstream-service-cluster') : '';
  const attributes = attributesOf(config, stream, peer, textOf(service ?? ''), '');
  attributes.contextExtensions = config.contextExtensions;
  attributes.routeMetadataContext = routeMetadataOf(config, stream);
  attributes.request = {
    time: { seconds: Math.floor(startedAt / 1000), nanos: (startedAt % 1000) * 1e6 },
    http: {
      id: nextId(),
      method: pseudo[':method'],
      path: textOf(pseudo[':path']),
      host: textOf(pseudo[':authority']),
      scheme: textOf(pseudo[':scheme']),
      protocol: request.protocol ?? 'HTTP/2',
      size: sizeOf(request, body),
      headers: sendsRawHeaders ? {} : joined(lines, textOf),
      headerMap: sendsRawHeaders ? { headers: lines.map(rawHeader) } : null,
      ...(body && (asBytes ? { rawBody: body.bytes } : { body: sanitize(body.bytes) })),
    },
  };
  const headerBytes = lines.reduce((sum, [name, value]) => sum + name.length + value.length, 0);
  return encode(attributes, headerBytes + (body?.bytes.length ?? 0));
}

/** An HTTP service gets the caller's own method, path and host, and only some of its headers. */
export function httpCheck(
  config: HttpConfig,
  service: HttpService,
  stream: Stream,
  body: Body | undefined,
): Omit<HttpServiceRequest, 'timeoutMs'> {
  const pseudo = pseudoHeadersOf(stream.request);
  const allowed = service.allowedHeaders ?? config.allowedHeaders ?? NONE;
  const lines = linesOf(stream.request).filter(
    ([name]) =>
      (name === 'authorization' || isListed(allowed, name)) &&
      !isListed(config.disallowedHeaders, name) &&
      // An operator may come to nothing, which must not leave the caller's value in its place.
      service.headersToAdd.every(added => added.name !== name),
  );
  if (body) lines.push([PARTIAL_BODY, String(!body.isWhole)]);
  const sent = config.sendsRawHeaders ? lines : Object.entries(joined(lines, sanitizeHeader));
  const headers = new HeaderList(sent.flat());
  applyEdits([{ remove: NONE, add: service.headersToAdd }], headers, stream);
  return {
    method: pseudo[':method'],
    authority: pseudo[':authority'],
    path: service.pathOverride || service.pathPrefix + pseudo[':path'],
    headers,
    body: body?.bytes,
    maxResponseBytes: MAX_HTTP_ANSWER_BYTES,
    truncates: true,
  };
}

function encode(attributes: Attributes, knownBytes = 0): Uint8Array {
  // The guess at the size of the rest need not be right, as the buffer grows if it must.
  const capacity = knownBytes + (knownBytes >> 4) + 1024;
  return envoy.service.auth.v3.CheckRequest.encode({ attributes }, capacity).finish(true);
}

function attributesOf(
  config: CheckConfig,
  stream: Stream,
  peer: Peer,
  caller: string,
  callee: string,
): Attributes {
  const identities = identitiesOf(peer);
  const labels = config.labelsKey ? stream.env.localMetadata?.[config.labelsKey] : undefined;
  return {
    source: {
      address: addressOf(peer.remoteAddress, peer.remotePort),
      service: caller,
      principal: peer.principals[0] ?? '',
      certificate: config.sendsCertificate ? (identities.pem ??= pemOf(peer.certificate)) : '',
    },
    destination: {
      address: addressOf(peer.localAddress, peer.localPort),
      service: callee,
      principal: identities.own,
      labels: isObject(labels) ? labelsOf(labels) : {},
    },
    tlsSession: config.sendsTlsSession ? { sni: peer.serverName } : null,
    metadataContext: { filterMetadata: metadataOf(config.metadataNamespaces, stream, peer) },
  };
}

interface Identities {
  /** The principal of the certificate that the caller was shown. */
  readonly own: string;
  pem?: string;
}

/** Certificates are parsed once for all of a connection's requests. */
const identities = new WeakMap<Peer, Identities>();

function identitiesOf(peer: Peer): Identities {
  let known = identities.get(peer);
  if (!known) {
    const der = peer.localCertificate;
    identities.set(peer, (known = { own: (der && allNamesOf(der)[0]) ?? '' }));
  }
  return known;
}

const pemOf = (der: Buffer | undefined): string =>
  der ? encodeURIComponent(new X509Certificate(der).toString()) : '';

const addressOf = (address: string, portValue: number): NonNullable<WirePeer['address']> =>
  address ? { socketAddress: { address, portValue } } : { pipe: {} };

function labelsOf(labels: object): Record<string, string> {
  const entries = Object.entries(labels) as [string, unknown][];
  return Object.fromEntries(entries.map(([k, v]) => [k, typeof v === 'string' ? v : '']));
}

function metadataOf(names: readonly string[], stream: Stream, peer: Peer): Record<string, Struct> {
  const found: Record<string, Struct> = {};
  for (const name of names) {
    const values = stream.metadata.get(name) ?? peer.metadata?.get(name);
    // A filter leaves `undefined` under a key for which it found nothing.
    const set = isObject(values) ? Object.entries(values).filter(([, v]) => v !== undefined) : NONE;
    if (set.length > 0) found[name] = toStruct(Object.fromEntries(set));
  }
  return found;
}

function routeMetadataOf(
  { routeMetadataNamespaces: names }: HttpConfig,
  { route }: Stream,
): NonNullable<Attributes['routeMetadataContext']> {
  const bytes = names.length > 0 ? route?.route.metadata : undefined;
  if (!bytes) return {};
  const all = Object.entries(decoders.config.core.v3.Metadata.decode(bytes).filterMetadata);
  return { filterMetadata: Object.fromEntries(all.filter(([name]) => names.includes(name))) };
}

/** Ids count up from a random number, so that those of two processes are most unlikely to meet. */
let lastId = randomBytes(8).readBigUInt64BE() >> 1n;
const nextId = (): string => String(++lastId);

/** It is how much of the body has been read, which is more than is sent if that is a part. */
function sizeOf(request: StreamRequest, body: Body | undefined): number {
  if (!body || body.isWhole) return body?.bytes.length ?? 0;
  return Number(request.header('content-length')) || -1;
}

function pseudoHeadersOf(
  request: StreamRequest,
): Record<':authority' | ':path' | ':method' | ':scheme', string> {
  return {
    ':authority': request.header(':authority') ?? '',
    ':path': request.path + request.search,
    ':method': request.header(':method') ?? '',
    ':scheme': request.isCall && request.peer?.secure ? 'https' : (request.scheme ?? 'http'),
  };
}

function linesOf(request: StreamRequest): [string, string][] {
  const lines = request.headers.pairs().filter(([name]) => name[0] !== ':' && !NOT_SHOWN.has(name));
  const upgrade = request.header('upgrade');
  if (upgrade) lines.push(['connection', 'upgrade'], ['upgrade', upgrade]);
  return lines;
}

function joined(
  lines: readonly (readonly [string, string])[],
  convert: (value: string) => string,
): Record<string, string> {
  const fields = Object.create(null) as Record<string, string>;
  for (const [name, value] of lines) {
    const before = fields[name];
    const separator = name === 'cookie' ? '; ' : ',';
    fields[name] = before === undefined ? convert(value) : before + separator + convert(value);
  }
  return fields;
}

const rawHeader = ([key, value]: readonly [string, string]): { key: string; rawValue: Buffer } => ({
  key,
  rawValue: Buffer.from(value, 'latin1'),
});

// Node holds a header as one character for each byte, and a protobuf string must be UTF-8.

const NOT_ASCII = /[\x80-\xff]/;

const textOf = (value: string): string =>
  NOT_ASCII.test(value) ? sanitize(Buffer.from(value, 'latin1')) : value;

const sanitizeHeader = (value: string): string =>
  NOT_ASCII.test(value) ? Buffer.from(textOf(value)).toString('latin1') : value;

/** As in Envoy, each byte that is not part of a UTF-8 character becomes `!`. */
function sanitize(bytes: Buffer): string {
  if (isAscii(bytes)) return bytes.toString('latin1');
  if (isUtf8(bytes)) return bytes.toString();
  const copy = Buffer.from(bytes);
  for (let at = 0; at < copy.length;) {
    const length = characterLength(copy, at);
    if (length === 0) copy[at] = 0x21;
    at += length || 1;
  }
  return copy.toString();
}

/** Gives zero if no character begins there (RFC 3629, section 4). */
function characterLength(bytes: Buffer, at: number): number {
  const first = bytes[at] ?? 0;
  if (first < 0x80) return 1;
  if (first < 0xc2 || first > 0xf4) return 0;
  const second = bytes[at + 1] ?? 0;
  if (second < (first === 0xe0 ? 0xa0 : first === 0xf0 ? 0x90 : 0x80)) return 0;
  if (second > (first === 0xed ? 0x9f : first === 0xf4 ? 0x8f : 0xbf)) return 0;
  const length = first < 0xe0 ? 2 : first < 0xf0 ? 3 : 4;
  for (let i = 2; i < length; i++) if (((bytes[at + i] ?? 0) & 0xc0) !== 0x80) return 0;
  return length;
}
