// What policies may ask about a request. Where a fact can be read in several ways, the usual reading
// comes first, and a test that must count against the caller tries them all.
import { unescape } from 'node:querystring';
import { addressBits } from '../../routing/address-bits';
import type { Peer } from '../../routing/request';
import type { StreamRequest } from '../../routing/stream';

export type Check = (facts: Facts) => boolean;

/** A JWT begins with a JSON object in base64url. */
const JWT = /(?<![\w-])e[wy][\w-]{8,}\.[\w-]{2,}\./;
const NOT_ASCII = /[\x80-\xff]/;

const addresses = new WeakMap<Peer, Record<'remoteIp' | 'localIp', string>>();

/** Node gives each byte of a header as a character, and a policy's text is UTF-8. */
const asText = (bytes: string): string =>
  NOT_ASCII.test(bytes) ? Buffer.from(bytes, 'latin1').toString() : bytes;

export class Facts {
  private clientBits: string | undefined;
  private token: boolean | undefined;

  constructor(
    readonly request: StreamRequest,
    readonly peer: Peer,
  ) {}

  get isGateway(): boolean {
    return this.request.clientAddress !== undefined;
  }

  /** A JWT filter can be told to look in any header, cookie or parameter, so all are searched. */
  get hasToken(): boolean {
    const { request } = this;
    const query = unescape(request.search);
    return (this.token ??=
      /bearer/i.test(request.header('authorization') ?? '') ||
      /[?&]access_token=/.test(query) ||
      [query, ...request.headers.pairs().flat()].some(text => JWT.test(text)));
  }

  /** Empty if it is unknown, as on a Unix socket. */
  address(kind: 'remoteIp' | 'clientIp' | 'localIp'): string {
    const { peer, request } = this;
    const { clientAddress = peer.remoteAddress } = request;
    if (kind === 'clientIp' && clientAddress !== peer.remoteAddress) {
      return (this.clientBits ??= addressBits(clientAddress));
    }
    let bits = addresses.get(peer);
    if (!bits) {
      bits = { remoteIp: addressBits(peer.remoteAddress), localIp: addressBits(peer.localAddress) };
      addresses.set(peer, bits);
    }
    return kind === 'localIp' ? bits.localIp : bits.remoteIp;
  }

  /** Routes and servlet containers may drop a segment's `;parameters`. */
  paths(all: boolean): readonly string[] {
    const { path } = this.request;
    return all && path.includes(';') ? [path, path.replace(/;[^/]*/g, '')] : [path];
  }

  /** gRPC takes the first kind of name that a certificate has (gRFC A41), and Envoy tries each. */
  principals(all: boolean): readonly string[] {
    const { principals, names = principals } = this.peer;
    // A caller with no certificate has the empty name.
    return principals.length === 0 ? [''] : all ? names : principals;
  }

  /** Letter case means nothing in a host's name. */
  serverNames(all: boolean): readonly string[] {
    const { serverName } = this.peer;
    return all ? [serverName.toLowerCase(), serverName] : [serverName.toLowerCase()];
  }

  /**
   * Empty if it is absent. gRPC joins a repeated header with commas, Envoy takes each line by itself,
   * and Node joins the lines in its own way for the application.
   */
  header(name: string, all: boolean): readonly string[] {
    // Routes do not see a call's binary headers, and policies do (gRFC A41).
    const joined = name.endsWith('-bin')
      ? this.request.headers.get(name)
      : this.request.header(name);
    const values = joined === undefined ? [] : [asText(joined)];
    if (!all) return values;
    if (name === ':authority' && joined) values.push(asText(joined).toLowerCase());
    // A server's routes do not see `te`.
    if (name === 'te' || joined?.includes(',')) {
      const lines = this.request.headers.all(name);
      const rejoined = lines.join(name === 'cookie' ? '; ' : ', ');
      if (lines.length > 0) values.push(...[...lines, rejoined].map(asText));
    }
    return values;
  }
}
