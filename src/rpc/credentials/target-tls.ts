import {
  type ChannelCredentials,
  type ChannelOptions,
  experimental,
  type VerifyOptions,
} from '@grpc/grpc-js';
import { isIP } from 'node:net';
import { checkServerIdentity } from 'node:tls';
import { hostOfTarget } from '../service-channel';
import type { Connect } from './prepared';

const NAME_OPTION = 'grpc.ssl_target_name_override';

/**
 * TLS as gRPC has it, in which the certificate must be for the target's host. grpc-js would send an
 * address as SNI, which RFC 6066 forbids and Node 26 throws for, so it is shown no target.
 */
export function connectToTarget(
  create: (verify: VerifyOptions) => ChannelCredentials,
  target: experimental.GrpcUri,
  { 'grpc.http_connect_target': beyondProxy, ...options }: ChannelOptions,
): Connect {
  const host =
    options[NAME_OPTION] || hostOfTarget(beyondProxy ?? experimental.uriToString(target));
  const credentials = create({
    checkServerIdentity: (_, certificate) => checkServerIdentity(host, certificate),
  });
  const connector = credentials._createSecureConnector(
    { scheme: 'dns', path: '' },
    { ...options, [NAME_OPTION]: isIP(host) ? '' : host },
  );
  return socket => connector.connect(socket);
}
