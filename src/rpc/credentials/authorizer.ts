import { Metadata, status } from '@grpc/grpc-js';
import type { Environment } from '../../util/environment';
import type { ServerConfig } from '../server-config';
import { GoogleDefault } from './google-default';
import { JwtTokenFile } from './jwt-token-file';
import { type Header, TokenError, type TokenSource } from './token-source';

/** What one stream sends to prove who we are. */
export interface Authorization {
  readonly metadata: Metadata;
  /** For a server that quotes a token when it refuses it. */
  redact(text: string): string;
}

/** Hiding a value as short as "1" would garble the server's words, and protect nothing. */
const MIN_SECRET_LENGTH = 4;

/** The call credentials and initial metadata of one management server. */
export class Authorizer {
  private readonly sources: TokenSource[];
  private readonly initial: NonNullable<ServerConfig['metadata']>;

  constructor(
    { credentials, callCredentials = [], metadata = [] }: ServerConfig,
    env: Environment,
  ) {
    this.initial = metadata;
    this.sources = callCredentials.map(({ path }) => new JwtTokenFile(path, env));
    if (credentials.type === 'google_default') this.sources.unshift(new GoogleDefault());
  }

  /** Rejects with a TokenError. */
  async authorize(): Promise<Authorization> {
    const initial = this.initial.map(([name, value]): Header => [name, value.reveal()]);
    const headers = [...initial];
    for (const source of this.sources) headers.push(...(await source.headers()));
    const metadata = new Metadata();
    try {
      // Node's HTTP/2 refuses to repeat `authorization`, so repeats are joined as HTTP allows.
      for (const [name, value] of headers) {
        if (name.endsWith('-bin')) metadata.add(name, Buffer.from(value));
        else metadata.set(name, [...metadata.get(name), value].join());
      }
    } catch {
      // grpc-js's own message quotes the value.
      throw new TokenError(
        status.UNAUTHENTICATED,
        'a token has characters that no header can hold',
      );
    }
    const tokens = headers
      .filter(([name]) => name.toLowerCase() === 'authorization')
      .map(([, value]) => value.replace(/^Bearer /i, ''))
      .concat(initial.map(([, value]) => value).filter(({ length }) => length >= MIN_SECRET_LENGTH))
      .filter(Boolean)
      // One value may be a part of another.
      .sort((a, b) => b.length - a.length);
    return {
      metadata,
      redact: text => tokens.reduce((rest, token) => rest.replaceAll(token, '[token]'), text),
    };
  }
}
