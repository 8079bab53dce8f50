// A token that something else keeps in a file, which goes to a management server in a header.
import { status } from '@grpc/grpc-js';
import { resolve } from 'node:path';
import type { HeaderFile } from '../resources/model/config-source';
import { parseToken, TokenError } from '../rpc/call-credentials';
import { parseText } from '../sources/file/format';
import { DocumentError } from '../util/document';
import { messageOf } from '../util/errors';
import { quote } from '../util/text';
import { MIB, readRegularFile, readTextFile } from '../util/text-file';
import { Field } from './field';

const FILTERS = 'envoy.extensions.filters.http';
const CODEC = `${FILTERS}.upstream_codec.v3.UpstreamCodec`;
const INJECTOR = `${FILTERS}.credential_injector.v3.CredentialInjector`;
const GENERIC = 'envoy.extensions.http.injected_credentials.generic.v3.Generic';

/** A header's value, which is read afresh for each stream, since tokens are rotated. */
export class HeaderFileValue {
  readonly file: HeaderFile;

  constructor(file: HeaderFile) {
    this.file = { ...file, path: resolve(file.path) };
  }

  /** Throws a TokenError. */
  reveal(): string {
    const { header, prefix, path, secret } = this.file;
    try {
      return prefix + parseToken(secret ? readSecret(path, secret) : readTextFile(path, MIB));
    } catch (error) {
      const problem = `the file ${quote(path)}, for the header ${header}, ${messageOf(error)}`;
      throw new TokenError(status.UNAVAILABLE, problem);
    }
  }
}

function readSecret(path: string, name: string): string {
  const secret = new Field(parseText(path, readRegularFile(path, MIB)))
    .get('resources')
    .list()
    .find(resource => resource.get('name').string() === name);
  if (!secret) throw new DocumentError(`has no Secret ${quote(name)}`);
  const data = secret.get('generic_secret').get('secret');
  const file = data.get('filename').string();
  if (!file) {
    const bytes = Buffer.from(data.get('inline_bytes').string(), 'base64');
    return data.get('inline_string').string() || bytes.toString();
  }
  try {
    return readTextFile(file, MIB);
  } catch (error) {
    throw new DocumentError(`names ${quote(file)}, which ${messageOf(error)}`);
  }
}

const isOfType = (config: Field, typeName: string): boolean =>
  config.get('@type').string().endsWith(`/${typeName}`);

/**
 * The headers that a static cluster's own `http_filters` add, as kgateway's bootstrap has them add
 * a token. Throws for a filter that does anything else.
 */
export function injectedHeaders(cluster: Field): HeaderFile[] {
  const extensions = cluster.get('typed_extension_protocol_options');
  return Object.keys(extensions.object())
    .flatMap(name => extensions.get(name).get('http_filters').list())
    .filter(filter => !isOfType(filter.get('typed_config'), CODEC))
    .map(filter => {
      const injector = filter.get('typed_config');
      const generic = injector.get('credential').get('typed_config');
      const secret = generic.get('credential');
      const source = secret.get('sds_config');
      const path =
        source.get('path_config_source').get('path').string() || source.get('path').string();
      if (!isOfType(injector, INJECTOR) || !isOfType(generic, GENERIC) || !path) {
        throw filter.error(
          'is not supported for a management server, whose only filter may be a ' +
            'credential_injector with a generic credential from a path_config_source',
        );
      }
      return {
        header: generic.get('header').string().toLowerCase() || 'authorization',
        prefix: generic.get('header_value_prefix').string(),
        path,
        secret: secret.get('name').string(),
        yields: injector.get('overwrite').value !== true,
      };
    });
}
