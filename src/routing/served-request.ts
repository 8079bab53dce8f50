// What the mesh has verified of a request that an application is handling. It loads with the core.
import type { PeerCertificate } from 'node:tls';
import { streamOfCall } from '../rpc/grpc-internals';
import { identityOf, type PeerIdentity } from '../security/peer-certificate';
import type { Peer } from './request';
import { type Stream, VERIFIED_CLAIMS } from './stream';

/**
 * @internal The key under which a message, a stream or a socket that was let through has its `Served`.
 * An application that bundles its own copy of this package can read what `xds-mesh/auto` has set.
 */
export const SERVED = Symbol.for('xds-mesh.served');

/** @internal */
export interface Served {
  readonly connection: { readonly peer: Peer; readonly identity: PeerIdentity | undefined };
  readonly filtered?: Pick<Stream, 'metadata'> | undefined;
}

/** @internal */
export interface Marked {
  [SERVED]?: Served | undefined;
}

/** What Fastify, Koa and node:http2's compatibility API wrap, or else a grpc-js call. */
interface Wrapper extends Marked {
  readonly raw?: Wrapper;
  readonly req?: Wrapper;
  readonly stream?: Marked;
  getAuthContext?(): { sslPeerCertificate?: PeerCertificate } | null;
}

/** @internal */
export function servedOf(given: Wrapper): Served | undefined {
  if (given.getAuthContext) return (streamOfCall(given) as Marked | undefined)?.[SERVED];
  const request = given.raw ?? given.req;
  return given[SERVED] ?? given.stream?.[SERVED] ?? request?.[SERVED] ?? request?.stream?.[SERVED];
}

/**
 * Who the caller's verified certificate says it is, or undefined if it has none. It takes a request
 * of node:http, node:http2, Express or Fastify, an HTTP/2 stream, Koa's context, a socket, or a
 * grpc-js call, whether a handler's or an interceptor's.
 */
export function getPeerIdentity(request: object): PeerIdentity | undefined {
  const served = servedOf(request);
  if (served) return served.connection.identity;
  const certificate = (request as Wrapper).getAuthContext?.()?.sslPeerCertificate;
  return certificate && identityOf(certificate);
}

/**
 * The claims of the first token that `jwt_authn` verified, or of the one from the provider that has
 * this name in its configuration. They are frozen. It takes the same requests as `getPeerIdentity`.
 */
export function getJwtClaims(
  request: object,
  provider?: string,
): Readonly<Record<string, unknown>> | undefined {
  const verified = servedOf(request)?.filtered?.metadata.get(VERIFIED_CLAIMS) ?? {};
  return Object.entries<Record<string, unknown>>(verified as Record<string, never>).find(
    ([name]) => provider === undefined || name === provider,
  )?.[1];
}
