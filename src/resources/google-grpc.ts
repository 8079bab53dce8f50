// A `GrpcService` that names its server by a gRPC target.
import { quote } from '../util/text';
import type { envoy } from '../wire/generated/config';
import * as credentials from '../wire/generated/grpc-credential';
import { asBuffer, toNumber, typeNameOf } from '../wire/scalars';
import type { GoogleTls, HeaderFile, ServerRef } from './model/config-source';
import { wrongType } from './type-url';
import type { Validation } from './validation';

type GoogleGrpc = envoy.config.core.v3.GrpcService.GoogleGrpc;

const FILE_FACTORY = 'envoy.grpc_credentials.file_based_metadata';
const FILE_CONFIG = 'envoy.config.grpc_credential.v3.FileBasedMetadataConfig';
/** Each takes a number, and means to grpc-js what it means to Envoy's gRPC library. */
const APPLIED_ARGS =
  /^grpc\.(keepalive_(time_ms|timeout_ms|permit_without_calls)|max_receive_message_length|enable_http_proxy)$/;
/** These change neither who is reached nor what is sent. */
const TUNING_ARGS =
  /^grpc\.(http2\..*|.*_(backoff_ms|buffer_size)|.*channelz|census|max_(send_message_length|metadata_size))$/;

export function validatePath(field: string, path: string, check: Validation): string {
  if (!path) check.reject(field, 'is required');
  if (path.includes('\0')) check.reject(field, 'has a NUL character');
  return path;
}

export function validateMetadataKey(field: string, key: string, check: Validation): string {
  if (!/^[\w.-]+$/.test(key)) check.reject(field, 'is not a valid metadata key');
  return key.toLowerCase();
}

export function validateGoogleGrpc(
  message: GoogleGrpc,
  check: Validation,
): Omit<Extract<ServerRef, { targetUri: string }>, 'metadata'> {
  const targetUri = message.targetUri || check.reject('target_uri', 'is required');
  const tls = check.within('channel_credentials', (): GoogleTls | undefined => {
    if (!message.channelCredentials) return undefined;
    const ssl =
      message.channelCredentials.sslCredentials ?? check.reject('', 'needs `ssl_credentials`');
    return {
      roots: validatePem('ssl_credentials.root_certs', ssl.rootCerts, check),
      key: validatePem('ssl_credentials.private_key', ssl.privateKey, check),
      chain: validatePem('ssl_credentials.cert_chain', ssl.certChain, check),
    };
  });
  const headerFiles = validateCallCredentials(message, check);
  if (headerFiles.length > 0 && !tls) {
    check.reject('call_credentials', 'would be sent in plaintext; set channel_credentials');
  }
  return { targetUri, tls, headerFiles, channelOptions: validateChannelArgs(message, check) };
}

function validateCallCredentials(
  { callCredentials, credentialsFactoryName: factory }: GoogleGrpc,
  check: Validation,
): readonly HeaderFile[] {
  if (!factory && callCredentials.length > 0) {
    check.reject('call_credentials', `is not supported without the factory ${FILE_FACTORY}`);
  }
  if (factory && factory !== FILE_FACTORY) {
    check.reject('credentials_factory_name', `must be ${FILE_FACTORY}, the only one supported`);
  }
  return check.each('call_credentials', callCredentials, ({ fromPlugin }) =>
    check.within('from_plugin.typed_config', () => {
      const any = fromPlugin?.typedConfig ?? check.reject('', 'is required');
      if (typeNameOf(any.type_url) !== FILE_CONFIG) {
        check.reject('', wrongType(any.type_url, 'but must be a FileBasedMetadataConfig'));
      }
      const { FileBasedMetadataConfig } = credentials.envoy.config.grpc_credential.v3;
      const config = check.decode(FileBasedMetadataConfig, any.value);
      return {
        header: validateMetadataKey('header_key', config.headerKey || 'authorization', check),
        prefix: config.headerPrefix,
        path: validatePath('secret_data.filename', config.secretData?.filename ?? '', check),
      };
    }),
  );
}

function validateChannelArgs(
  { channelArgs }: GoogleGrpc,
  check: Validation,
): ServerRef['channelOptions'] {
  const options: Record<string, number> = {};
  for (const [name, { intValue }] of Object.entries(channelArgs?.args ?? {})) {
    const field = `channel_args.args[${quote(name)}]`;
    if (TUNING_ARGS.test(name)) check.skip(field);
    else if (!APPLIED_ARGS.test(name)) check.reject(field, 'is not supported');
    else options[name] = toNumber(intValue ?? check.reject(field, 'needs an int_value'));
  }
  return Object.keys(options).length > 0 ? options : undefined;
}

function validatePem(
  field: string,
  data: envoy.config.core.v3.DataSource | null | undefined,
  check: Validation,
): GoogleTls['roots'] {
  if (!data) return undefined;
  if (data.watchedDirectory) check.skip(`${field}.watched_directory`);
  if (data.filename) return { file: validatePath(`${field}.filename`, data.filename, check) };
  const pem = data.inlineBytes ? asBuffer(data.inlineBytes).toString() : data.inlineString;
  if (!pem) check.reject(field, 'needs `filename`, `inline_string` or `inline_bytes`');
  return { pem };
}
