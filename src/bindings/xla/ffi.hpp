// The part of XLA's foreign function interface, major version 0, that the handler uses.
#pragma once

#include <cstddef>
#include <cstdint>

namespace instride::xla::ffi {

inline constexpr int kMajorVersion = 0;

/// A trait: the handler's launches may be captured once and replayed.
inline constexpr std::uint32_t kCapturable = 1;

// NOLINTBEGIN(performance-enum-size)

enum class ExtensionKind : std::int32_t { metadata = 1 };

enum class AttributeKind : std::int32_t { array = 1, dictionary = 2, scalar = 3, string = 4 };

enum class ErrorCode : std::int32_t {
  invalid_argument = 3,
  resource_exhausted = 8,
  unimplemented = 12,
  internal = 13,
};

/// All other types that reach the handler have one byte.
enum class ElementType : std::int32_t {
  int32 = 4,
  int64 = 5,
  uint32 = 8,
  float16 = 10,
  float32 = 11,
  float64 = 12,
  bfloat16 = 16,
};

// NOLINTEND(performance-enum-size)

struct Error;
struct Context;

struct Extension {
  std::size_t struct_size;
  ExtensionKind kind;
  Extension* next;
};

/// Most structs begin with this.
struct Header {
  std::size_t struct_size;  ///< Up to the end of the last member, without padding.
  Extension* extensions;
};

struct Version {
  Header header;
  int major, minor;
};

struct Metadata {
  std::size_t struct_size;
  Version version;
  std::uint32_t traits;
};

/// In a call that only asks the handler about itself.
struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

/// Dense, in the layout that the custom call asked for.
struct Buffer {
  Header header;
  ElementType type;
  void* data;
  std::int64_t rank;
  std::int64_t* shape;
};

/// The operands, or the results.
struct Buffers {
  Header header;
  std::int64_t size;
  std::int32_t* kinds;
  Buffer** buffers;
};

/// With no terminating zero.
struct String {
  const char* data;
  std::size_t size;
};

struct Scalar {
  ElementType type;
  void* value;
};

struct Array {
  ElementType type;
  std::size_t size;
  void* data;
};

struct Dictionary {
  Header header;
  std::int64_t size;
  AttributeKind* kinds;
  String** names;
  void** values;
};

struct NewError {
  Header header;
  const char* message;
  ErrorCode code;
};

/// XLA fills in the answer.
template <class Answer>
struct Question {
  Header header;
  Context* context;
  Answer answer;
};

struct Api {
  using Unused = void (*)();

  Header header;
  Version version;
  const void* internals;
  Error* (*make_error)(NewError* error);
  Unused before_stream[3];
  Error* (*get_stream)(Question<void*>* question);
  Unused before_device[12];
  Error* (*get_device)(Question<std::int32_t>* question);
};

struct CallFrame {
  Header header;
  const Api* api;
  Context* context;
  std::int32_t stage;
  Buffers operands, results;
  Dictionary attributes;
};

/// Returns null on success.
using Handler = Error*(CallFrame* frame);

}  // namespace instride::xla::ffi
