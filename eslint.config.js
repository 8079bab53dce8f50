const path = require('node:path');
const js = require('@eslint/js');
const globals = require('globals');
const typescript = require('typescript-eslint');

const SRC = path.join(__dirname, 'src');
/** The files directly in src/, which are the package's main entries. */
const ENTRIES = '.';

/** The folders of src/, lowest first. Each may import those of the rows above its own. */
const LAYERS = [
  ['util'],
  ['wire'],
  ['resources'],
  ['security'],
  ['rpc'],
  ['sources', 'watchers'],
  ['routing', 'filters', 'lb'],
  ['upstream'],
  ['inbound'],
  ['bootstrap', 'telemetry'],
  ['inspect'],
  ['client'],
  ['resolver', 'server', 'http'],
  ['outbound'],
  [ENTRIES],
  ['istio', 'linkerd'],
  ['auto', 'admin', 'testing'],
  ['cli'],
];

/** A route's plan holds its filters, and filters see that plan, so these two are one layer. */
const PARTNERS = { routing: 'filters', filters: 'routing' };

const MAY_IMPORT = Object.fromEntries(
  LAYERS.flatMap((row, index) => row.map(layer => [layer, LAYERS.slice(0, index).flat()])),
);

/** These serve gRPC and HTTP alike, so they may know neither. */
const TRANSPORT_NEUTRAL = ['resources', 'watchers', 'routing', 'filters', 'lb'];
const TRANSPORT = /^(@grpc\/grpc-js|undici)(\/|$)/;

function layerOf(file) {
  const [first, ...rest] = path.relative(SRC, file).split(path.sep);
  return rest.length > 0 || Object.hasOwn(MAY_IMPORT, first) ? first : ENTRIES;
}

/** Checks every way of naming a module, including lazy `require()` and type-only imports. */
const importDirection = {
  meta: {
    type: 'problem',
    schema: [],
    messages: {
      unknownLayer: 'src/{{from}} needs a place in LAYERS in eslint.config.js.',
      direction: 'src/{{from}} may not import src/{{to}}.',
      transport: 'src/{{from}} is transport-neutral and may not import {{specifier}}.',
      ownName: 'Import our own modules by relative path, not as {{specifier}}.',
      computed: 'Name the module with a plain string, so that bundlers can follow it.',
    },
  },
  create(context) {
    const from = layerOf(context.filename);
    if (!Object.hasOwn(MAY_IMPORT, from)) {
      return {
        Program: node => context.report({ node, messageId: 'unknownLayer', data: { from } }),
      };
    }
    const allowed = new Set([from, PARTNERS[from], ...MAY_IMPORT[from]]);

    function check(node) {
      if (!node) return;
      const specifier = node.value;
      const report = (messageId, to) =>
        context.report({ node, messageId, data: { from, to, specifier } });
      if (typeof specifier !== 'string') {
        report('computed');
      } else if (specifier.startsWith('.')) {
        const to = layerOf(path.resolve(path.dirname(context.filename), specifier));
        if (!allowed.has(to)) report('direction', to === ENTRIES ? 'index' : to);
      } else if (/^xds-mesh(\/|$)/.test(specifier)) {
        report('ownName');
      } else if (TRANSPORT_NEUTRAL.includes(from) && TRANSPORT.test(specifier)) {
        report('transport');
      }
    }

    return {
      'ImportDeclaration, ImportExpression, ExportNamedDeclaration, ExportAllDeclaration': node =>
        check(node.source),
      'CallExpression[callee.name="require"]': node => check(node.arguments[0]),
      TSExternalModuleReference: node => check(node.expression),
      TSImportType: node => check(node.source),
    };
  },
};

const UNUSED = { argsIgnorePattern: '^_', ignoreRestSiblings: true };

module.exports = [
  { ignores: ['dist/', 'src/wire/generated/', '.tap/'] },
  js.configs.recommended,
  {
    linterOptions: { reportUnusedDisableDirectives: 'error' },
    rules: {
      eqeqeq: ['error', 'always', { null: 'ignore' }],
      'no-unused-vars': ['error', UNUSED],
      'no-var': 'error',
      'prefer-const': 'error',
    },
  },
  {
    files: ['**/*.{js,cjs}'],
    languageOptions: { sourceType: 'commonjs', globals: globals.node },
  },
  { files: ['**/*.mjs'], languageOptions: { globals: globals.nodeBuiltin } },
  ...typescript.configs.recommendedTypeChecked.map(config => ({
    ...config,
    files: ['src/**/*.ts'],
  })),
  {
    files: ['src/**/*.ts'],
    languageOptions: { parserOptions: { projectService: true, tsconfigRootDir: __dirname } },
    plugins: { layers: { rules: { 'import-direction': importDirection } } },
    rules: {
      'layers/import-direction': 'error',
      '@typescript-eslint/no-unused-vars': ['error', UNUSED],
      // `require('./x') as typeof import('./x')` is how a module stays off the start-up path.
      '@typescript-eslint/no-require-imports': 'off',
    },
  },
  {
    files: ['src/**/*.ts'],
    ignores: ['src/rpc/grpc-internals.ts'],
    rules: {
      'no-restricted-syntax': [
        'error',
        ...[
          'Literal[value=/^@grpc.grpc-js.build/]',
          'Identifier[name=/^(internalChannel|http2Servers|removeActiveCall|getOrCreateSubchannel|_isSecure|_equals|_createSecureConnector|_getConstructorOptions)$/]',
        ].map(selector => ({
          selector,
          message: "grpc-js's private members belong in src/rpc/grpc-internals.ts.",
        })),
      ],
    },
  },
];
