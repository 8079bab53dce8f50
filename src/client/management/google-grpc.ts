// A management server that is named by a `google_grpc` target.
import { resolve } from 'node:path';
import type { AllowedService } from '../../bootstrap/allowed-services';
import { Field } from '../../bootstrap/field';
import { readServerUri } from '../../bootstrap/server-uri';
import type { GoogleTls } from '../../resources/model/config-source';
import type { Pem } from '../../resources/model/tls';
import { looksLikePem } from '../../resources/tls/tls-secrets';
import type { ChannelCredentialsConfig } from '../../rpc/server-config';
import { messageOf } from '../../util/errors';
import { Secret } from '../../util/secret';
import { quote } from '../../util/text';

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

/**
 * A server that is not `trusted` chooses among the `allowed` targets, and never the credentials.
 */
export function resolveTarget(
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
