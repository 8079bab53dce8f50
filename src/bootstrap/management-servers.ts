// Turns a management server's name in a config source into what it takes to connect to it.
import { resolve } from 'node:path';
import type {
  ApiTransport,
  GoogleTls,
  HeaderFile,
  ServerFeatures,
  ServerRef,
  Transport,
} from '../resources/model/config-source';
import type { Pem } from '../resources/model/tls';
import { type Profile, RULES } from '../resources/profile';
import { looksLikePem } from '../resources/tls/secrets';
import type { ChannelCredentialsConfig, ServerConfig } from '../rpc/server-config';
import { messageOf } from '../util/errors';
import { Secret } from '../util/secret';
import { quote } from '../util/text';
import type { AllowedService } from './config';
import { Field } from './field';
import { readServerUri } from './grpc-bootstrap';
import { HeaderFileValue } from './header-file';
import { authorityOf, resolveCluster, type StaticResources } from './static-cluster';

/** Envoy's default limit on a request's headers. */
const MAX_BYTES = 60 * 1024;
const MAX_ENTRIES = 100;
/** The transport writes these itself, or HTTP/2 forbids them. */
const RESERVED =
  /^(grpc-.*|__proto__|host|te|connection|keep-alive|proxy-connection|transfer-encoding|upgrade|http2-settings|accept-encoding|content-(type|length|encoding)|user-agent)$/;

type Metadata = NonNullable<ServerConfig['metadata']>;

/** The parts of a bootstrap that say which servers there are. */
interface KnownServers {
  readonly profile: Profile;
  readonly envoy?: StaticResources;
  readonly allowedServices?: ReadonlyMap<string, AllowedService>;
}

/**
 * `features` are those of the server that names this one. Reads no file and opens no connection.
 * Throws an Error that names the problem.
 */
export function resolveServer(
  ref: ServerRef,
  apiType: ApiTransport['kind'],
  bootstrap: KnownServers,
  features: ServerFeatures,
): ServerConfig {
  const trusted = features.trusted || RULES[bootstrap.profile].trustsEveryServer;
  const server: Omit<ServerConfig, 'apiType' | 'features'> =
    'cluster' in ref
      ? resolveCluster(ref, bootstrap.envoy, features)
      : resolveTarget(ref, bootstrap.allowedServices, trusted);
  const files = 'cluster' in ref ? headersOf(ref.cluster, bootstrap.envoy) : ref.headerFiles;
  // A server that could name any file could have its content sent to a target.
  if (files.length > 0 && !trusted) {
    throw new Error(
      'call_credentials names a file, and the server that sent it lacks trusted_xds_server',
    );
  }
  const metadata = readMetadata(ref, files);
  const channelOptions =
    (server.channelOptions ?? ref.channelOptions)
      ? { ...server.channelOptions, ...ref.channelOptions }
      : undefined;
  const sendsToken = server.callCredentials || server.credentials.type === 'google_default';
  if (sendsToken && metadata?.some(([name]) => name === 'authorization')) {
    throw new Error("initial_metadata sets authorization, as the bootstrap's credentials do");
  }
  return {
    ...server,
    apiType: apiType === 'REST' ? 'GRPC' : apiType,
    metadata,
    channelOptions,
    features,
  };
}

/**
 * Does the same for a filter's service, whose cluster may come by CDS. The cluster then has the
 * credentials, and `uri` is the authority to send.
 */
export function resolveService(
  ref: ServerRef,
  bootstrap: KnownServers,
  features: ServerFeatures,
): ServerConfig {
  if (!('cluster' in ref)) return resolveServer(ref, 'GRPC', bootstrap, features);
  const uri = authorityOf(ref.authority, ref.cluster);
  const metadata = readMetadata(ref, []);
  return { uri, credentials: { type: 'insecure' }, apiType: 'GRPC', metadata, features };
}

function headersOf(cluster: string, resources: StaticResources | undefined): readonly HeaderFile[] {
  const headers = resources?.injectedHeaders.get(cluster) ?? [];
  if (typeof headers !== 'string') return headers;
  throw new Error(`the static cluster ${quote(cluster)} ${headers}`);
}

function readPem(field: string, part: GoogleTls['key']): Pem | undefined {
  if (!part) return undefined;
  if ('pem' in part) return { kind: 'inline', text: new Secret(part.pem) };
  if (looksLikePem(part.file)) {
    throw new Error(
      `ssl_credentials.${field}.filename holds PEM text, which goes in inline_string`,
    );
  }
  return { kind: 'file', path: resolve(part.file) };
}

function readCredentials(tls: GoogleTls | undefined): ChannelCredentialsConfig {
  if (!tls) return { type: 'insecure' };
  const chain = readPem('cert_chain', tls.chain);
  const key = readPem('private_key', tls.key);
  if (!chain !== !key) {
    throw new Error('ssl_credentials must set both cert_chain and private_key, or neither');
  }
  return {
    type: 'tls_context',
    verifiesTarget: true,
    tls: {
      identity: chain && key && { kind: 'pem', chain, key },
      trust: { roots: readPem('root_certs', tls.roots) ?? { kind: 'system' }, names: [] },
      minVersion: 'TLSv1.2',
      maxVersion: 'TLSv1.3',
      alpn: [],
      sni: '',
      sniFromHost: false,
      verifiesSni: false,
    },
  };
}

function readTarget(target: string): string {
  try {
    return readServerUri(new Field(target, 'target_uri'));
  } catch (cause) {
    const problem = messageOf(cause).replace('cannot be used: ', '');
    throw new Error(problem.replace('channel_creds', 'channel_credentials'), { cause });
  }
}

/** A server that is not `trusted` chooses among the `allowed` targets, and never the credentials. */
function resolveTarget(
  { targetUri, tls }: { readonly targetUri: string; readonly tls: GoogleTls | undefined },
  allowed: ReadonlyMap<string, AllowedService> | undefined,
  trusted: boolean,
): AllowedService {
  const uri = readTarget(targetUri);
  const listed = allowed?.get(targetUri);
  if (trusted && (tls || !listed)) return { uri, credentials: readCredentials(tls) };
  if (!listed) {
    throw new Error(
      `target_uri ${quote(targetUri)} is not in the bootstrap's allowed_grpc_services, and the server that names it lacks trusted_xds_server`,
    );
  }
  if (tls && listed.credentials.type === 'insecure') {
    throw new Error(
      `ssl_credentials asks for TLS, but allowed_grpc_services has ${quote(targetUri)} as insecure`,
    );
  }
  return listed;
}

/** The headers to send on each stream: `initial_metadata`, and those whose values are in `files`. */
function readMetadata(ref: ServerRef, files: readonly HeaderFile[]): Metadata | undefined {
  let metadata = readInitialMetadata(ref);
  for (const file of files) {
    const { header } = file;
    if (RESERVED.test(header)) throw new Error(`the header ${quote(header)} is reserved`);
    const others = metadata.filter(([name]) => name !== header);
    if (file.yields && others.length < metadata.length) continue;
    metadata = [...others, [header, new HeaderFileValue(file)]];
  }
  return metadata.length > 0 ? metadata : undefined;
}

/** Its characters are already checked. No error quotes a value. */
function readInitialMetadata(ref: ServerRef): Metadata {
  const size = ref.metadata.reduce((sum, [key, value]) => sum + key.length + value.length, 0);
  if (size > MAX_BYTES || ref.metadata.length > MAX_ENTRIES) {
    throw new Error(
      `initial_metadata is over the limit of ${MAX_ENTRIES} entries or ${MAX_BYTES / 1024} KiB`,
    );
  }
  return ref.metadata.map(([name, text], index) => {
    const refuse = (problem: string): Error => new Error(`initial_metadata[${index}].${problem}`);
    if (RESERVED.test(name)) throw refuse(`key is ${quote(name)}, which is reserved`);
    if (name.endsWith('-bin')) return [name, new Secret(text)];
    // HTTP/2 allows no space at either end.
    const value = text.trim();
    if ('cluster' in ref && /%[A-Z_]{3,}[%(]/.test(value)) {
      throw refuse('value has a %COMMAND% for Envoy to fill in, which is not supported');
    }
    return [name, new Secret(value)];
  });
}

/**
 * Throws unless a server with `features` may send us to `transport`, and we know how to get there.
 * A gRPC bootstrap lists whom the client talks to, so its control plane can make it neither read a
 * file nor dial another server (gRFC A47), unless it is trusted (A81) or the target is allowed
 * (A102).
 */
export function admitSource(
  transport: Transport,
  bootstrap: KnownServers,
  features: ServerFeatures,
): void {
  if (transport.kind === 'ads') return;
  const isConfined = !RULES[bootstrap.profile].trustsEveryServer && !features.trusted;
  if (transport.kind === 'file') {
    if (!isConfined) return;
    throw new Error(
      'it names a local file, which under a gRPC bootstrap needs `trusted_xds_server` among the ' +
        "server's `server_features`",
    );
  }
  for (const server of transport.servers) {
    if (transport.forFilter) resolveService(server, bootstrap, features);
    else resolveServer(server, transport.kind, bootstrap, features);
  }
}
