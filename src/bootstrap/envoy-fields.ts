import { DocumentError } from '../util/document';
import { nearest } from '../util/spelling';
import { fold, truncate } from '../util/text';
import { encodeJson, JsonError } from '../wire/json';
import type { Field } from './field';

/** Reads the parts of an Envoy bootstrap, and keeps the paths of those that have no effect. */
export class Reading {
  readonly skipped: string[] = [];

  /** Skips every member of `field` but the `known`. */
  only(field: Field, ...known: string[]): Field {
    const folded = known.map(fold);
    for (const [key, value] of Object.entries(field.object())) {
      if (value === undefined || value === null || folded.includes(fold(key))) continue;
      this.skip(join(field.path, key), nearest(key, known)?.name);
    }
    return field;
  }

  skip(path: string, suggestion?: string): void {
    this.skipped.push(truncate(path, 300) + (suggestion ? ` (did you mean ${suggestion}?)` : ''));
  }

  /** The bytes that a control plane would send for `field`, or what is wrong with it. */
  encode(typeName: string, field: Field, json: unknown = field.value): Uint8Array | Unreadable {
    try {
      return encodeJson(typeName, json, {
        onSkipped: (path, suggestion) => this.skip(join(field.path, path), suggestion),
      });
    } catch (error) {
      if (!(error instanceof JsonError)) throw error;
      return new Unreadable(`${field.path}${error.path ? '.' : ': '}${error.message}`);
    }
  }
}

export class Unreadable {
  constructor(readonly problem: string) {}

  toError(): DocumentError {
    return new DocumentError(`cannot be used: ${this.problem}`);
  }
}

function join(path: string, key: string): string {
  return path ? `${path}.${key}` : key;
}
