// Names nothing in bridge.dll, and says whether it is loaded. It is built with no Windows SDK.
extern "C" {
int printf(const char* format, ...);
void exit(int status);
void* GetModuleHandleA(const char* name);  // NOLINT(readability-identifier-naming)
}

int main() { printf("%s\n", GetModuleHandleA("bridge.dll") != nullptr ? "loaded" : "absent"); }

#ifdef _MSC_VER
// What MSVC's own start-up code does: the linker sorts the static initialisers between these two sections.
using Initialiser = void (*)();
#pragma section(".CRT$XCA", read)
#pragma section(".CRT$XCZ", read)
__declspec(allocate(".CRT$XCA")) extern const Initialiser kFirst[] = {nullptr};
__declspec(allocate(".CRT$XCZ")) extern const Initialiser kLast[] = {nullptr};

extern "C" void start() {
  for (const Initialiser* volatile next = kFirst; next < kLast; next = next + 1) {
    if (*next != nullptr) (*next)();
  }
  exit(main());
}
#endif
