// The caller that `explain` is asked about, and its request as a served port would see it.
import { isIP } from 'node:net';
import type { PeerCertificate } from 'node:tls';
import type { Ends } from '../../inbound/caller';
import type { Connection } from '../../inbound/connection';
import type { PortAddress } from '../../inbound/find-listener';
import type { Application } from '../../inbound/port';
import { InboundRequest } from '../../inbound/request';
import { formatAddress } from '../../resources/address';
import type { Peer } from '../../routing/request';
import type { Body } from '../../routing/stream';
import { allNamesOf, identityOf } from '../../security/peer-certificate';
import { isObject } from '../../util/collections';
import type { Environment } from '../../util/environment';
import { type Asked, checkRequest } from './request';
import type { ExplainedCaller, ExplainOptions } from './types';

/** It is reserved for documentation (RFC 5737), so it is neither local nor internal. */
const OUTSIDE = '192.0.2.1';
const EPHEMERAL_PORT = 49152;
const USUAL_ALPN = { grpc: ['h2'], http: ['http/1.1'], tcp: [] };
const KEY = { name: 'ECDSA', namedCurve: 'P-256', hash: 'SHA-256' };

export class Caller implements Asked {
  readonly target: string;
  /** It is also taken for the kind of the application. */
  readonly protocol: Application['kind'] & Asked['protocol'];
  readonly method: string;
  readonly host: string;
  readonly hasPath: boolean;
  path: string;
  /** What the port is bound to. */
  readonly address: PortAddress;
  readonly ends: Ends;
  /** It is unset for a caller that speaks plaintext. */
  readonly tls:
    | {
        readonly identity: string | undefined;
        readonly serverName: string;
        readonly alpn: readonly string[];
      }
    | undefined;
  readonly claims: ExplainedCaller['claims'];
  private readonly pathAndQuery: string;
  private readonly flat: readonly string[];

  /** Throws a TypeError if the target or the options make no sense. */
  constructor(target: string, options: ExplainOptions) {
    const headers = checkRequest(options);
    const { caller = {}, method, path } = options;
    checkCaller(caller, options);
    const { listener } = options;
    if (listener !== undefined && (typeof listener !== 'string' || ['', '*'].includes(listener))) {
      throw new TypeError('`listener` must be the name of a Listener');
    }
    const { identity, serverName, alpn, tcp } = caller;
    const { host, port } = (this.address = parseServed(target));
    this.target = formatAddress(host, port);
    this.protocol = tcp ? 'tcp' : method ? 'http' : 'grpc';
    this.method = tcp ? '' : (method?.toUpperCase() ?? 'POST');
    const authority = headers.get(':authority') ?? headers.all('host')[0] ?? this.target;
    this.host = tcp ? '' : authority;
    this.hasPath = path !== undefined;
    this.pathAndQuery = path ?? (tcp ? '' : '/');
    this.path = this.pathAndQuery.replace(/\?.*/s, '');
    headers.removeWhere(name => name === 'host' || name.startsWith(':'));
    if (this.protocol === 'grpc' && headers.get('content-type') === undefined) {
      headers.add('content-type', 'application/grpc');
    }
    const isSecure = caller.tls ?? (identity ?? serverName ?? alpn) !== undefined;
    const head =
      this.protocol === 'grpc' ? [':scheme', isSecure ? 'https' : 'http', ':authority'] : ['host'];
    this.flat = [...head, authority, ...headers.flat];
    this.ends = {
      remoteAddress: caller.address ?? OUTSIDE,
      remotePort: caller.port ?? EPHEMERAL_PORT,
      localAddress: caller.destination ?? host,
      localPort: port,
    };
    this.tls = isSecure
      ? { identity, serverName: serverName ?? '', alpn: alpn ?? USUAL_ALPN[this.protocol] }
      : undefined;
    this.claims = caller.claims;
  }

  /** The certificate, in DER, is unset unless the port has asked for one and accepted it. */
  peer(isSecure: boolean, raw?: Buffer): Peer {
    return {
      ...this.ends,
      secure: isSecure,
      serverName: (isSecure && this.tls?.serverName) || '',
      principals: raw ? identityOf({ raw } as PeerCertificate).principals : [],
      names: raw ? allNamesOf(raw) : [],
      certificate: raw,
    };
  }

  /** Each is new, since a connection manager and filters edit it. */
  request(peer: Peer, env: Environment): InboundRequest {
    // Routes and filters ask no more of a connection than this.
    const socket = {
      getPeerCertificate: () => ({ raw: peer.certificate }),
      getCertificate: () => null,
    };
    const connection = { env, peer, socket } as unknown as Connection;
    const request = new UnsentRequest(connection, this.method, this.pathAndQuery, [...this.flat]);
    request.protocol = this.protocol === 'grpc' ? 'HTTP/2' : 'HTTP/1.1';
    if (this.protocol === 'http') request.upgrade = request.headers.get('upgrade');
    return request;
  }
}

/** It has no body, and nothing ever answers it. */
class UnsentRequest extends InboundRequest {
  protocol = 'HTTP/1.1';
  readonly progress = 'none';
  readonly isReceived = true;

  readBody(): Promise<Body> {
    return Promise.resolve({ bytes: Buffer.alloc(0), isWhole: true });
  }

  onEnd(): void {}
  timedOut(): void {}
  protected interceptResponse(): void {}
  protected refuse(): void {}

  protected watchTraffic(): boolean {
    return true;
  }
}

/** A certificate with this one name, so that it is read and matched as a real caller's is. */
export async function certificateFor(identity: string): Promise<Buffer> {
  const x509 = require('@peculiar/x509') as typeof import('@peculiar/x509');
  const { webcrypto } = require('node:crypto') as typeof import('node:crypto');
  const type = identity.includes(':') ? 'url' : 'dns';
  const { rawData } = await x509.X509CertificateGenerator.createSelfSigned(
    {
      keys: await webcrypto.subtle.generateKey(KEY, false, ['sign', 'verify']),
      signingAlgorithm: KEY,
      extensions: [new x509.SubjectAlternativeNameExtension([{ type, value: identity }])],
    },
    webcrypto,
  );
  return Buffer.from(rawData);
}

function parseServed(target: string): PortAddress {
  const [, v6, v4, port] = /^(?:(?:\[(.+)\]|([^:]+))?:)?(\d{1,5})$/.exec(target) ?? [];
  const host = v6 ?? v4 ?? '0.0.0.0';
  if (isIP(host) && isPort(Number(port))) return { host, port: Number(port) };
  throw new TypeError('The target must be a served port, such as 8080 or 10.0.0.1:8080');
}

const isPort = (port: unknown): boolean =>
  typeof port === 'number' && Number.isInteger(port) && port > 0 && port <= 65535;
const isName = (name: unknown): boolean => typeof name === 'string' && /^[!-~]{1,2048}$/.test(name);
const isAddress = (ip: unknown): boolean => typeof ip === 'string' && isIP(ip) !== 0;
const isFlag = (flag: unknown): boolean => typeof flag === 'boolean';

const FIELDS: Record<keyof ExplainedCaller, [(value: unknown) => boolean, string]> = {
  address: [isAddress, 'an IP address'],
  port: [isPort, 'a port'],
  destination: [isAddress, 'an IP address'],
  tls: [isFlag, 'a boolean'],
  identity: [isName, 'a URI or a DNS name'],
  serverName: [isName, 'a DNS name'],
  alpn: [list => Array.isArray(list) && list.every(isName), 'a list of protocols'],
  claims: [isObject, 'a JSON object'],
  tcp: [isFlag, 'a boolean'],
};

/** No error quotes a value, since it may be a token that was put in the wrong place. */
function checkCaller(caller: ExplainedCaller, options: ExplainOptions): void {
  if (!isObject(caller)) throw new TypeError('`caller` must be an object');
  for (const [name, [isValid, kind]] of Object.entries(FIELDS)) {
    const value = caller[name];
    if (value !== undefined && !isValid(value)) {
      throw new TypeError(`\`caller.${name}\` must be ${kind}`);
    }
  }
  if (caller.tls === false && (caller.identity ?? caller.serverName ?? caller.alpn)) {
    throw new TypeError('A caller with no TLS has no identity, server name or ALPN');
  }
  const { method, path, headers = {} } = options;
  if (caller.tcp && (method ?? path ?? caller.claims ?? Object.keys(headers)[0])) {
    throw new TypeError('A TCP connection has no method, path, headers or claims');
  }
}
