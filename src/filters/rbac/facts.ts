// What policies may ask about a request. Where a fact can be read in several ways, the usual reading
// comes first, and a test that must count against the caller tries them all.
import { LRUCache } from 'lru-cache';
import { unescape } from 'node:querystring';
import { NONE } from '../../resources/validation';
import { addressBits } from '../../routing/address-bits';
import { beforeSemicolon, foldPath, withOtherEnd } from '../../routing/loose-path';
import type { Peer } from '../../routing/request';
import {
  ASSUMED_CLAIMS,
  type Stream,
  type StreamRequest,
  VERIFIED_CLAIMS,
} from '../../routing/stream';
import { subjectOf } from '../../security/peer-certificate';
import { type AltName, readAltNames } from '../../security/peer-names';
import { isObject } from '../../util/collections';
import { isSupplied, type MetadataPath, metadataValue } from '../metadata';
import type { Subject } from './rules';

/** Undefined if it is unknown, which leaves any test of it in doubt. */
export type Readings = readonly string[] | undefined;

interface Names {
  readonly altNames: readonly AltName[];
  readonly subject: string | undefined;
}

/** A JWT begins with a JSON object in base64url. */
const JWT = /(?<![\w-])e[wy][\w-]{8,}\.[\w-]{2,}\./;
const NOT_ASCII = /[\x80-\xff]/;
const MAPPED = /^::ffff:(?=\d+\.)/i;
const MAX_ADDRESS_LENGTH = 64;
const NO_NAME = [''];

const bitsByAddress = new LRUCache<string, string>({ max: 1024, memoMethod: addressBits });
const namesByPeer = new WeakMap<Peer, Names>();
let lastId = 0;

/** Node gives each byte of a header as a character, and a policy's text is UTF-8. */
const asText = (bytes: string): string =>
  NOT_ASCII.test(bytes) ? Buffer.from(bytes, 'latin1').toString() : bytes;

const isString = (value: unknown): value is string => typeof value === 'string';

/** A Unix socket has neither addresses nor ports. */
const ip = (address: string): Readings => (address ? [address.replace(MAPPED, '')] : undefined);
const port = (number: number): Readings => (number ? [String(number)] : undefined);

export class Facts {
  /** It lets rules tell that they have met this request already, without keeping it. */
  readonly id = ++lastId;
  /** The first metadata that was asked for in vain, which helps to explain a denial. */
  unsupplied: MetadataPath | undefined = undefined;
  private readonly request: StreamRequest;
  private token: boolean | undefined = undefined;

  constructor(
    private readonly stream: Pick<Stream, 'request' | 'metadata'>,
    readonly peer: Peer,
    /** A gateway judges the request that it will send on, and a server the one that it was sent. */
    readonly isGateway: boolean,
  ) {
    this.request = stream.request;
  }

  get hasTls(): boolean {
    return this.peer.secure;
  }

  get hasCertificate(): boolean {
    return this.peer.principals.length > 0;
  }

  get isCall(): boolean {
    return this.request.isCall === true;
  }

  /** With `all` it gives every reading, and else only those that are sure. */
  read(subject: Subject, all: boolean): Readings {
    const { peer, request } = this;
    switch (subject.kind) {
      case 'path':
        return this.paths(all);
      case 'loosePath': {
        if (!request.isRoutedLoosely) return NONE;
        const folded = this.paths(all).map(foldPath);
        const paths = subject.eitherEnd ? [...folded, ...folded.map(withOtherEnd)] : folded;
        const query = subject.withQuery && request.search.toLowerCase();
        return query ? paths.map(path => path + query) : paths;
      }
      case 'header':
        return this.header(subject.name, all);
      case 'headerNames':
        return request.headers.pairs().map(([name]) => name);
      case 'principal':
        // gRPC takes the first kind of name that a certificate has (gRFC A41), and Envoy tries each.
        return this.hasCertificate ? (all && peer.names) || peer.principals : NO_NAME;
      case 'serverName':
        // Letter case means nothing in a host's name.
        return [peer.serverName.toLowerCase(), ...(all ? [peer.serverName] : NONE)];
      case 'san':
      case 'sanList': {
        // Without TLS, Envoy's matcher has no answer for these inputs, and so denies.
        if (subject.kind === 'sanList' && !peer.secure) return undefined;
        const names = namesOf(peer)
          .altNames.filter(({ type, oid }) => type === subject.type && oid === subject.oid)
          .map(({ value }) => value);
        if (subject.kind === 'san' || names.length < 2) return names;
        return all ? [names.join(), ...names] : [names.join()];
      }
      case 'certificateSubject':
        return peer.secure ? [namesOf(peer).subject].filter(isString) : undefined;
      case 'directIp':
        return ip(peer.directAddress ?? peer.remoteAddress);
      case 'remoteIp':
        return ip(peer.remoteAddress);
      case 'clientIp':
        return this.clientIps(all);
      case 'localIp':
        return ip(peer.localAddress);
      case 'localPort':
        return port(peer.localPort);
      case 'clientPort':
        return peer.remotePort ? [String(this.clientPort)] : undefined;
      case 'clientIpAndPort':
        return this.clientIps(all)?.map(
          host => `${host.includes(':') ? `[${host}]` : host}:${this.clientPort}`,
        );
      case 'bits':
        return this.read(subject.of, all)?.map(text =>
          text.length > MAX_ADDRESS_LENGTH ? '' : bitsByAddress.memo(text),
        );
      case 'metadata':
      case 'metadataItems':
      case 'metadataKeys': {
        if (!this.knows(subject)) return undefined;
        const value = this.metadata(subject);
        if (subject.kind === 'metadata') return isString(value) ? [value] : NONE;
        if (subject.kind === 'metadataKeys') return isObject(value) ? Object.keys(value) : NONE;
        return Array.isArray(value) ? value.filter(isString) : NONE;
      }
    }
  }

  /** A caller that names another address may be lying, or may be a proxy for the whole world. */
  private clientIps(all: boolean): Readings {
    const { clientAddress = this.peer.remoteAddress, doubtedAddress } = this.request;
    if (doubtedAddress === undefined || doubtedAddress === clientAddress) return ip(clientAddress);
    return all ? [clientAddress, doubtedAddress].flatMap(each => ip(each) ?? NONE) : NONE;
  }

  /** What no filter here supplies might come from one of Envoy's. */
  knows(at: MetadataPath): boolean {
    if (isSupplied(at, this.stream.metadata)) return true;
    const isClaim =
      at.filter === 'envoy.filters.http.jwt_authn' ||
      (at.filter === 'istio_authn' && at.path[0]?.startsWith('request.auth.') === true);
    // A request with no token has no claims.
    if (isClaim && !this.mayHaveToken) return true;
    this.unsupplied ??= at;
    return false;
  }

  metadata(at: MetadataPath): unknown {
    return metadataValue(at, this.stream.metadata);
  }

  /** Routes and servlet containers may drop a segment's `;parameters`. */
  paths(all: boolean): readonly string[] {
    const { path } = this.request;
    return all && path.includes(';')
      ? [path, path.replace(/;[^/]*/g, ''), beforeSemicolon(path)]
      : [path];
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
    // Express and Fastify answer HEAD with the handler for GET.
    if (name === ':method' && joined === 'HEAD' && this.request.isRoutedLoosely) values.push('GET');
    // A server's routes do not see `te`.
    if (name === 'te' || joined?.includes(',')) {
      const lines = this.request.headers.all(name);
      const rejoined = lines.join(name === 'cookie' ? '; ' : ', ');
      if (lines.length > 0) values.push(...[...lines, rejoined].map(asText));
    }
    return values;
  }

  /** As in Envoy, an address from `x-forwarded-for` has the port 0. */
  private get clientPort(): number {
    const { remoteAddress, remotePort } = this.peer;
    return (this.request.clientAddress ?? remoteAddress) === remoteAddress ? remotePort : 0;
  }

  /** A JWT filter can be told to look in any header, cookie or parameter, so all are searched. */
  private get mayHaveToken(): boolean {
    if (this.token !== undefined) return this.token;
    const { request } = this;
    const { metadata } = this.stream;
    if (request.isConnection || metadata.get(ASSUMED_CLAIMS)) return true;
    // A filter that has verified a token may also have taken it off the request.
    if (Object.keys(metadata.get(VERIFIED_CLAIMS) ?? {}).length > 0) return true;
    const query = unescape(request.search);
    return (this.token =
      /bearer/i.test(request.header('authorization') ?? '') ||
      /[?&]access_token=/.test(query) ||
      [query, ...request.headers.pairs().flat()].some(text => JWT.test(text)));
  }
}

function namesOf(peer: Peer): Names {
  let names = namesByPeer.get(peer);
  if (!names) namesByPeer.set(peer, (names = readNames(peer)));
  return names;
}

function readNames({ certificate, principals }: Peer): Names {
  if (certificate) {
    return { altNames: readAltNames(certificate), subject: subjectOf(certificate) || undefined };
  }
  // The caller that `explain` imagines has names but no certificate, so their form tells their type.
  const subject = principals.find(name => /^\w+=/.test(name));
  const altNames = principals
    .filter(name => name !== subject)
    .map((value): AltName => ({ type: value.includes(':') ? 'URI' : 'DNS', value }));
  return { altNames, subject };
}
